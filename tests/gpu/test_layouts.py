"""Pipeline stages, context ranks and other families on two ranks, against the built-in sampler."""

import json

import pytest

from megatron_nvfp4.sync import export_checkpoint
from tests.gpu.jobs import Training, places
from tests.support.models import config_of

# Widths that the GPU's attention kernels take.
LATENT = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
CASES = {
    "pipeline": ("qwen3_moe", {}, {"pipeline": 2, "virtual_stages": 2}),
    "context": ("qwen3_moe", {}, {"context": 2}),
    "deepseek": ("deepseek_v3", LATENT, {"expert": 2}),
    "glm": ("glm4_moe", {}, {"expert": 2}),
    "qwen3_next": ("qwen3_next", {}, {"expert": 2}),
}


def run_config(folder, family, changes, parallel):
    (folder / "config.json").write_text(json.dumps(config_of(family, initializer_range=0.05, **changes)))
    return {
        "recipe": "nvfp4-rl",
        "model": folder / "config.json",
        "reward": "letters",
        "bitwise": False,
        "steps": 3,
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 8},
        "optimizer": {"lr": 1e-2, "micro_batch_tokens": 64, "distributed": True},
        "parallel": parallel,
        "tracking": {"tensorboard": False},
    }


@pytest.mark.parametrize("case", CASES)
def test_it_trains_saves_and_exports(device, has_te, tmp_path, case):
    with Training(places(device, 2), run_config(tmp_path, *CASES[case]), tmp_path / "run") as training:
        steps = training.metrics()
    print(case, [(step["logprob_gap"], step["grad_norm"]) for step in steps])
    assert len(steps) == 3 and all(step["grad_norm"] > 0 for step in steps[:2])
    # The rate is so high that a sampler with the weights of the step before would be 0.5 away.
    assert max(step["logprob_gap"] for step in steps) < 0.1
    assert [record["te"] for record in training.records()] == [has_te] * 2
    export_checkpoint(tmp_path / "run", tmp_path / "export", "nvfp4-rl")
