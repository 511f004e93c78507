"""With `bitwise`, the trainer's logprob of every sampled token is the built-in sampler's."""

import json

import pytest
import torch

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.sampler import bitwise
from tests.hosts.test_hosts import run
from tests.support.models import config_of
from tests.support.ranks import run_on_ranks
from tests.support.runs import metrics_in, prepare, train

long = pytest.mark.long
# A run takes the GPU where there is one.
everywhere = pytest.mark.gpu if torch.cuda.is_available() else lambda test: test


def settings(folder, family, *more, **changes):
    """Biases start at zero, so it takes a second step. Many tokens stop a sample, so lengths vary."""
    (folder / "config.json").write_text(json.dumps(config_of(family, **changes)))
    fixed = "bitwise=true optimizer.lr=1e-2 rollout.temperature=0.7 rollout.max_new_tokens=12"
    batches = "optimizer.micro_batch_size=2 rollout.batch_size=11 checkpoints.save=false"
    return [f"model={folder / 'config.json'}", *fixed.split(), *batches.split(), *more]


def assert_exact(metrics):
    assert len(metrics) >= 2
    assert all((line["logprob_gap"], line["kl"]) == (0.0, 0.0) and line["grad_norm"] for line in metrics)


@everywhere
@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen2_moe", "nvfp4-rl"),
        pytest.param("qwen3_moe", "nvfp4-rl", marks=long),
        pytest.param("granitemoe", "nvfp4-rl", marks=long),
        pytest.param("qwen3_moe", "nvfp4-w4a16", marks=long),
        pytest.param("qwen2_moe", "mxfp8", marks=long),
        pytest.param("granitemoe", "bf16", marks=long),
    ],
)
def test_no_token_differs(tmp_path, family, recipe):
    assert_exact(train(tmp_path / "run", *settings(tmp_path, family, f"recipe={recipe}")))


@long
@everywhere
def test_with_replay_recomputation_several_updates_and_stale_batches(tmp_path):
    more = (
        "rollout.replay_routing=true recompute=true optimizer.updates_per_step=2 asynchronous.max_staleness=1"
    )
    first, second = train(tmp_path / "run", *settings(tmp_path, "qwen3_moe", *more.split()))
    assert first["logprob_gap"] == second["quantization_gap"] == 0 < second["staleness_gap"]


@long
@pytest.mark.parametrize("layout", [[], ["parallel.expert=2"], ["parallel.pipeline=2"]], ids=str)
def test_under_data_expert_and_pipeline_parallelism(tmp_path, layout):
    assert_exact(run_on_ranks(2, train, tmp_path / "run", *settings(tmp_path, "qwen2_moe", *layout))[0])


@pytest.mark.long
def test_one_more_rounding_in_the_sampler_brings_the_gap_back_and_stops_the_run(tmp_path, monkeypatch):
    def rounds_before_the_bias(module, x):
        return dense.linear(x, module.weight) + (0 if module.bias is None else module.bias)

    monkeypatch.setattr(bitwise, "_linear", rounds_before_the_bias)
    with pytest.raises(RunError, match="Step 2: bitwise is set, but"):
        train(tmp_path / "run", *settings(tmp_path, "qwen2_moe", "steps=3"))
    assert [line["logprob_gap"] > 0 for line in metrics_in(tmp_path / "run")] == [False, True]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("recipe=nvfp4-rl-no-per-token", "per-tensor activation scales"),
        ("backend=te", "the te back end"),
        ("parallel.tensor=2", "parallel.tensor"),
        ("parallel.expert_tensor=2", "parallel.expert_tensor"),
    ],
)
def test_what_cannot_be_equal_is_refused_before_any_model_is_built(tmp_path, monkeypatch, setting, message):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, "bitwise=true", setting)


@long
def test_a_script_under_run_takes_the_option():
    [(_, ordinary, _)] = run("nvfp4-rl")
    [(code, losses, output)] = run("nvfp4-rl", options=["--bitwise"])
    assert code == 0, output
    assert losses != ordinary and losses[0] == pytest.approx(ordinary[0], rel=0.01)
    assert losses[-1] < losses[0] - 0.5
    [(code, losses, output)] = run("nvfp4-rl", "--hidden-dropout", 0.1, options=["--bitwise"])
    assert (code, losses) == (2, []) and "Bitwise mode does not cover config.hidden_dropout" in output
