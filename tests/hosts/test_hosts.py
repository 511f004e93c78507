"""Each way in, on Megatron's real `pretrain()`."""

import argparse
import io
import json
import os
import re
import sys
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from megatron_nvfp4 import hosts
from megatron_nvfp4.checkpoints.record import read_record
from megatron_nvfp4.cli import main
from tests.models.configs import small_config
from tests.support.ranks import run_on_ranks

SCRIPT = Path(__file__).with_name("pretrain_tiny.py")
ARGUMENTS = """
    --num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --num-experts 4 --moe-ffn-hidden-size 64 --ffn-hidden-size 64 --swiglu --disable-bias-linear
    --normalization RMSNorm --position-embedding-type rope --bf16 --transformer-impl local
    --micro-batch-size 2 --global-batch-size 4 --train-iters 3 --lr 1e-2 --eval-iters 0 --eval-interval 100
    --tokenizer-type NullTokenizer --vocab-size 128 --dataloader-type external --distributed-backend gloo
    --use-cpu-initialization --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-persist-layer-norm --no-rope-fusion --hidden-dropout 0 --attention-dropout 0
    --init-method-std 0.1 --moe-token-dispatcher-type alltoall
""".split()  # noqa: SIM905


def captured(function, *args):
    """The exit code, the losses, and everything printed."""
    import torch.distributed as dist

    dist.destroy_process_group = lambda *_: None  # the ranks still have to meet after the script
    code = 0
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        try:
            function(*args)
        except SystemExit as stop:
            code = stop.code
    return code, [float(loss) for loss in re.findall(r"LOSS (\S+)", output.getvalue())], output.getvalue()


def run(recipe, *arguments, ranks=1, options=(), script=SCRIPT):
    command = ["run", "--recipe", recipe, *options, str(script), *ARGUMENTS, *map(str, arguments)]
    return run_on_ranks(ranks, captured, main, command)


def edited_script(way):
    from megatron_nvfp4.hosts.script import prebuilt_dataset_helpers
    from megatron_nvfp4.trainer.cpu import megatron_training_on_cpu
    from tests.hosts import pretrain_tiny

    sys.argv = [
        "script",
        *ARGUMENTS,
        *(["--nvfp4-recipe", "nvfp4-rl", "--nvfp4-backend", "reference"] * (way == "flag")),
    ]
    if way == "miles":
        os.environ["MEGATRON_NVFP4_RECIPE"] = "nvfp4-rl"
        hosts.miles_init(argparse.Namespace())
    with megatron_training_on_cpu(), prebuilt_dataset_helpers():
        pretrain_tiny.main(hosts.add_recipe_arguments, [hosts.pre_wrap_hook("nvfp4-rl")] * (way == "hook"))


@pytest.fixture(scope="module")
def under_recipe(tmp_path_factory):
    saved = tmp_path_factory.mktemp("saved")
    [(code, losses, output)] = run("nvfp4-rl", "--save", saved, "--save-interval", 2)
    assert code == 0, output
    return losses, output, saved


def test_an_unedited_script_trains_under_the_recipe(under_recipe):
    losses, output, _ = under_recipe
    assert re.search(r"0-2 +routed_experts +nvfp4 W 1x16", output)
    assert len(losses) == 6
    assert losses[-1] < losses[0] - 0.5
    [(_, plain, _)] = run_on_ranks(1, captured, edited_script, "none")
    assert plain[0] != losses[0]


@pytest.mark.parametrize("way", ["flag", "hook", "miles"])
def test_every_way_in_gives_the_same_losses(under_recipe, way):
    """The hook quantizes weights afresh in each microbatch, so this also shows that reuse is never stale."""
    [(code, losses, output)] = run_on_ranks(1, captured, edited_script, way)
    assert (code, losses) == (0, under_recipe[0]), output


def test_virtual_stages_resume_from_a_one_rank_checkpoint(under_recipe):
    losses, _, saved = under_recipe
    layout = ["--pipeline-model-parallel-size", 2, "--num-virtual-stages-per-pipeline-rank", 2]
    first, last = run("nvfp4-rl", "--load", saved, "--ckpt-step", 2, "--no-load-optim", *layout, ranks=2)
    assert (first[0], last[0], last[1]) == (0, 0, losses[4:]), last[2]
    assert re.search(r"0-2 +routed_experts +nvfp4 W 1x16", first[2])


def test_checkpoints_carry_the_recipe_and_another_needs_the_flag(under_recipe):
    saved = under_recipe[2]
    assert read_record(saved / "iter_0000002").recipe.name == "nvfp4-rl"
    [(code, losses, output)] = run("mxfp8", "--load", saved, "--ckpt-step", 2)
    assert (code, losses) == (2, [])
    assert "was trained under recipe 'nvfp4-rl'" in output
    [(code, losses, _)] = run("mxfp8", "--load", saved, "--ckpt-step", 2, options=["--change-recipe"])
    assert (code, len(losses)) == (0, 2)


def test_a_conflicting_flag_stops_the_script_before_its_first_step():
    [(code, losses, output)] = run("nvfp4-rl", "--first-last-layers-bf16")
    assert (code, losses) == (2, [])
    assert "error: --first-last-layers-bf16" in output


def test_a_script_that_the_recipe_never_reached_fails(tmp_path):
    (tmp_path / "other.py").write_text("import sys\nprint('ARGUMENTS', sys.argv[-3:])\nsys.exit(0)")
    [(code, _, output)] = run("nvfp4-rl", "--recipe", "a b; $HOME", "--backend", script=tmp_path / "other.py")
    assert code == 1
    assert "never reached" in output
    assert "ARGUMENTS ['--recipe', 'a b; $HOME', '--backend']" in output


def test_a_script_s_own_exit_code_is_kept(tmp_path):
    (tmp_path / "failing.py").write_text("raise SystemExit(7)")
    assert run("nvfp4-rl", script=tmp_path / "failing.py")[0][0] == 7


def test_a_worker_without_the_variable_says_so(monkeypatch):
    monkeypatch.delenv("MEGATRON_NVFP4_RECIPE", raising=False)
    with pytest.raises(ValueError, match="MEGATRON_NVFP4_RECIPE is not set in this worker"):
        hosts.miles_init(argparse.Namespace())


@pytest.mark.parametrize(
    ("recipe", "declared", "flag", "served"),
    [
        ("nvfp4-rl", None, None, "BF16"),
        ("nvfp4-rl", {"quant_method": "fp8"}, None, "FP8"),
        ("nvfp4-rl", None, "mxfp8", "MXFP8"),
        ("nvfp4-rl", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, None, None),
        ("nvfp4-rl", None, "nvfp4_online", None),
        ("mxfp8", {"quant_method": "mxfp8"}, None, None),
        ("bf16", None, None, None),
    ],
)
def test_miles_engines_must_serve_the_recipe_s_format(tmp_path, monkeypatch, recipe, declared, flag, served):
    config = small_config("qwen3_moe") | ({"quantization_config": declared} if declared else {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    args = argparse.Namespace(hf_checkpoint=str(tmp_path), debug_train_only=False, sglang_quantization=flag)
    monkeypatch.setattr("megatron_nvfp4.hosts.selection.select_from_environment", lambda _: None)
    monkeypatch.setenv("MEGATRON_NVFP4_RECIPE", recipe)
    with pytest.raises(ValueError, match=f"and the rollout engine {served}") if served else nullcontext():
        hosts.miles_init(args)
    monkeypatch.setenv("MEGATRON_NVFP4_ROLLOUT", "0")
    hosts.miles_init(args)
