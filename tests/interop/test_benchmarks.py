"""The serving benchmarks, with a small model against the real SGLang on a CPU. No time is compared."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from benchmarks.serving.random_weights import in_fp8, random_tensors
from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.models import describe_model
from tests.interop.environments import ROOT, sglang_python
from tests.interop.sglang_server import free_port
from tests.support.models import config_of
from tests.sync.cases import save

pytestmark = [pytest.mark.interop, pytest.mark.slow]


@pytest.fixture
def benchmark(tmp_path):
    sglang_python()
    config = config_of("qwen3_moe", vocab_size=256, initializer_range=0.02)
    (model := tmp_path / "small.json").write_text(json.dumps(config))
    launcher = shlex.join([sys.executable, "-m", "tests.interop.sglang_server"])

    def run(name, flags):
        words = ["--model", model, "--layers", "3", "--launcher", launcher, "--port", str(free_port())]
        command = [sys.executable, "-m", f"benchmarks.serving.{name}", *words, *flags.split()]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_reward_rises_in_both_schedules_after_syncs_there_and_back(benchmark):
    output = benchmark("rl", "--config tiny")
    assert re.findall(r"equal to the cold start: (\w+)", output) == ["True", "False", "True"]
    assert re.findall(r"(\w+): 20 steps", output) == ["synchronous", "asynchronous"]


def test_bitwise_mode_has_no_gap(benchmark):
    assert "logprob_gap [0.0, 0.0, 0.0]" in benchmark("bitwise", "--set rollout.max_new_tokens=8")


def test_every_kind_of_update_is_proved(benchmark):
    assert benchmark("updates", "--rounds 1").count("check digest") == 4


def test_a_bf16_update_is_compared_with_and_without_the_plugin(benchmark):
    output = benchmark("bf16_updates", "--engine sglang --bucket-mib 0.1 --rounds 1")
    assert re.findall(r"(.+): [\d.]+ s,", output) == ["nvfp4-rl", "BF16, no plugin"]


def test_rollouts_are_compared_with_bf16(benchmark):
    output = benchmark("rollouts", "--sequences 4 --tokens 4 --long-tokens 100 --rounds 1")
    assert re.findall(r"(.+): [\d.]+ times BF16", output) == ["4 sequences", "responses of 100 tokens"]
    assert len(re.findall(r"distinct experts in a step: [2-4]\.", output)) == 2


def test_a_quantized_cache_is_compared_with_its_recipe_without_one(benchmark):
    recipes = "--recipe nvfp4-rl-kv4 --against nvfp4-rl"
    sizes = "--sequences 4 --tokens 64 --long-tokens 400 --midpoint --rounds 1"
    output = benchmark("rollouts", f"{recipes} {sizes}")
    cases = re.findall(r"(.+): [\d.]+ times NVFP4-RL", output)
    assert cases == ["4 sequences", "the middle of responses of 400 tokens"]


@pytest.mark.parametrize("experts_only", [False, True])
def test_the_fp8_baseline_has_the_weights_of_the_others(tmp_path, experts_only):
    config = config_of("qwen3_moe", hidden_size=256, moe_intermediate_size=128, head_dim=64)
    shapes = describe_model(config)
    for name, own in (("bf16", config), ("fp8", in_fp8(config, experts_only))):
        save(tmp_path / name, own, dict(random_tensors(describe_model(own), "cpu")))
    exact, rounded = (HuggingFaceSource(tmp_path / name, shapes).read for name in ("bf16", "fp8"))
    for linear in shapes.linears:
        name = f"{linear.name_of(1)}.weight"
        error = (rounded(name) - exact(name)).float().norm() / exact(name).float().norm()
        assert 0.02 < error < 0.03 if (linear.routed if experts_only else linear.module) else error == 0


def test_sampling_is_compared_with_and_without_bitwise_mode(benchmark):
    output = benchmark("bitwise_cost", "--cases 2x40 --prompt-tokens 40 --tokens 32")
    assert re.findall(r"(\w+), 2 prompts of 40: [\d.]+ s", output) == ["ordinary", "bitwise"]


def test_switching_sides_is_timed_in_steps_without_a_gap(benchmark):
    output = benchmark("colocation", "--tokens 8 --steps 2")
    assert len(re.findall(r"gap 0.0: .* Switching took [\d.]+%", output)) == 2
