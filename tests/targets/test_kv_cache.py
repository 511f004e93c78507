"""No settings let one side quantize the KV cache and the other not. test_limits.py has the limits."""

import json

import pytest

from megatron_nvfp4 import InputError, load_recipe
from megatron_nvfp4.cli import main
from megatron_nvfp4.launch import plan_job
from megatron_nvfp4.targets.emit import TARGETS
from tests.targets.cases import emitted, found, run_audit, write_checkpoint_json
from tests.targets.test_limits import Example, Inputs, cached


def sides(trainer, sampler):
    return emitted("megatron", trainer, plugin=True), emitted("sglang", sampler, plugin=True, bitwise=None)


@pytest.mark.parametrize("recipe", ["nvfp4-rl-kv4", "nvfp4-rl-kv8"])
def test_what_emit_writes_audits_clean(recipe, tmp_path):
    paths = [write_checkpoint_json(tmp_path / "export", recipe)]
    report = run_audit(tmp_path, *sides(recipe, recipe), recipe=load_recipe(recipe), checkpoint_paths=paths)
    assert report.findings == []


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("plugin", [False, True])
def test_emit_refuses_every_other_target(target, plugin):
    if not (plugin and target.startswith(("megatron", "sglang"))):
        with pytest.raises(InputError, match="quantizes kv_cache"):
            emitted(target, "nvfp4-rl-kv4", plugin=plugin, bitwise=None)


@pytest.mark.parametrize(
    "recipes", ["nvfp4-rl nvfp4-rl-kv4", "nvfp4-rl-kv4 nvfp4-rl", "nvfp4-rl-kv4 nvfp4-rl-kv8"]
)
def test_audit_sees_caches_that_differ(recipes, tmp_path):
    assert list(found(run_audit(tmp_path, *sides(*recipes.split())))) == ["kv-cache"]


def test_audit_sees_a_side_without_the_plugin(tmp_path):
    trainer, sampler = sides("nvfp4-rl-kv4", "nvfp4-rl-kv4")
    assert "kv-cache" in found(run_audit(tmp_path, trainer, emitted("sglang")))
    assert "kv-cache" in found(run_audit(tmp_path, emitted("megatron"), sampler))


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({"gpus": 2}, False),
        ({"gpus": 4, "flags": "--attn-dp-size 2"}, False),
        ({"gpus": 4, "flags": "--attention-data-parallel-size=2"}, False),
        ({"gpus": 4, "flags": "--attn-dp-size 1"}, True),
        ({"parallel": {"tensor": 4}}, True),
    ],
)
def test_a_rank_must_have_all_queries_of_its_keys(changes, refused, tmp_path):
    assert bool(Inputs(cached(**changes), tmp_path).table()) == refused


def test_emit_and_launch_take_data_parallel_attention_as_the_remedy(tmp_path, capsys):
    inputs = Inputs(cached(gpus=4, flags="--attn-dp-size 2"), tmp_path)
    command = f"emit nvfp4-rl-kv8 --model {inputs.model} --for sglang --plugin --engine-gpus 4 --json".split()
    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert "--attn-dp-size" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--attn-dp-size", "2"])
    settings = json.loads(capsys.readouterr().out)
    assert (
        "--attn-dp-size 2" in " ".join(settings["args"]) and settings["env"]["MEGATRON_NVFP4_BITWISE"] == "1"
    )
    assert not run_audit(tmp_path, rollout=json.dumps(settings), shapes=inputs.shapes).findings
    inputs.launch()


@pytest.mark.parametrize(
    ("target", "plugin", "groups", "cause"),
    [("sglang", True, 3, "does not divide"), ("sglang", False, 2, "Leave it"), ("vllm", True, 2, "Leave it")],
)
def test_emit_refuses_attention_groups_that_it_cannot_follow(target, plugin, groups, cause):
    with pytest.raises(InputError, match=cause):
        emitted(target, plugin=plugin, engine_gpus=4, attention_groups=groups)


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_a_job_turns_bitwise_mode_and_the_plugin_on(gpu, tmp_path):
    model = Inputs(Example(), tmp_path).model
    settings = f"model={model} recipe=nvfp4-rl-kv4 engine.kind=sglang job.engine_nodes=1 cluster.gpu={gpu}"
    settings += " job.ranks_per_node=2 job.engine_gpus=1"
    job = plan_job("tiny", "slurm", overrides=settings.split(), out=tmp_path / "job", ignore_memory=True)
    text = "".join(map(str, job.files.values()))
    assert "bitwise: true" in text and "MEGATRON_NVFP4_BITWISE=1" in text
