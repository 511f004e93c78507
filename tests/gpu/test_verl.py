"""verl's own trainer, unmodified, with Ray, its optimizer, its offloading and its engines' sleep."""

import json
import os
import shlex

import pytest

from tests.gpu.jobs import Process, places
from tests.interop.hosts.verl_job import MISMATCH, RECIPE, STEPS, write_job

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128, "initializer_range": 0.04}
RAY = "address=local include_dashboard=false num_cpus=8 num_gpus=1 object_store_memory=200000000"


def run_verl(folder, engine, **variables):
    """Its exit code, its output, and each step's metrics."""
    name = f"MEGATRON_NVFP4_TEST_VERL_{engine.upper()}"
    if not os.environ.get(name):
        pytest.skip(f"{name} is not set")
    folder.mkdir()
    _, _, overrides = write_job(folder, engine, **SIZES)
    overrides += [f"++ray_kwargs.ray_init.{setting}" for setting in RAY.split()]
    log = folder / "metrics.jsonl"
    variables |= {"VERL_FILE_LOGGER_PATH": str(log), "RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
    variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Ray then takes the loopback address
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    # Without this file in its home, Ray asks the clouds' metadata servers, even with its reports off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    variables |= {"HOME": str(folder)}
    command = shlex.split(os.environ[name])
    with Process([*command, *overrides], folder / "verl.log", places("cuda", 1)[0] | variables) as job:
        code = job.wait()
    lines = log.read_text().splitlines() if log.exists() else []
    return code, job.output, [step for line in lines if MISMATCH in (step := json.loads(line)["data"])]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_grpo_steps_with_the_recipe_on_both_sides(tmp_path, engine):
    code, output, steps = run_verl(tmp_path / "job", engine)
    assert code == 0, output[-8000:]
    print([step[MISMATCH] for step in steps])
    assert len(steps) == STEPS and all(step["actor/grad_norm"] > 0 for step in steps)
    assert f"matrices in '{RECIPE}' have the trainer's digests" in output
    # verl compares probabilities, at first about 1.5/128. 0.1 is test_vllm.py's bound on `logprob_gap`.
    first, *later = (step[MISMATCH] for step in steps)
    assert first < 0.1 * 1.5 / 128
    assert max(later) < 5 * first  # with stale weights, it would be many times that


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_job_stops_if_verl_did_not_load_the_plugin(tmp_path, engine):
    code, output, steps = run_verl(tmp_path / "job", engine, VERL_USE_EXTERNAL_PLUGINS="none")
    assert "without the trainer's digests" in output
    assert not steps and code != 0
