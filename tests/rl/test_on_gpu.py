"""`train` and `ablate` where the trainer and the built-in sampler share one GPU."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.engines.builtin import InProcessEngine
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.numerics.bitwise.attention import WholeSequences
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.sampler.engine import BuiltInSampler
from megatron_nvfp4.sampler.types import Request, SamplingParams
from megatron_nvfp4.study.ablate.design import design_ablation
from megatron_nvfp4.study.ablate.running import run_ablation
from megatron_nvfp4.study.ablate.summary import SpikeRule
from megatron_nvfp4.sync import WeightSync
from megatron_nvfp4.trainer.build.attention import CausalAttention
from megatron_nvfp4.trainer.ranks import current_device, free_memory
from tests.support.models import config_of, layout, megatron_model
from tests.support.runs import SHORT, train

pytestmark = pytest.mark.gpu


def test_staleness_is_told_from_quantization_under_replay(tmp_path):
    settings = ("optimizer.lr=5e-3", "steps=4", "asynchronous.max_staleness=1", "rollout.replay_routing=true")
    metrics = train(tmp_path, *settings)
    assert [line["staleness"] for line in metrics] == [0, 1, 1, 1]
    assert all(0 < line["quantization_gap"] < 0.04 for line in metrics)
    assert all(line["staleness_gap"] > 0.1 for line in metrics[1:])


def test_a_resumed_run_goes_on_as_the_whole_one(tmp_path):
    whole = train(tmp_path / "whole", "steps=3")
    train(tmp_path / "parts", "steps=2")
    assert train(tmp_path / "parts", "steps=3", resume=True) == whole


def test_an_ablation_gives_back_the_memory_of_each_run(tmp_path):
    config = load_run_config(None, [*SHORT, "checkpoints.save=false"])

    def held_after(seeds):
        report = run_ablation(design_ablation(config, ["nvfp4-rl"], seeds, tmp_path), SpikeRule())
        assert report["recipes"]["nvfp4-rl"]["runs"] == seeds
        free_memory()
        return torch.cuda.memory_allocated()

    assert held_after(1) == held_after(3)


def test_batch_after_batch_of_graphs_gives_the_eager_samples_in_the_same_memory():
    config = config_of("qwen3_moe")
    requests = [Request([3, 4, 5 + seed % 3], seed) for seed in range(16)]
    # Responses end at different times, so a batch captures several graphs.
    settings = SamplingParams(
        max_new_tokens=64,
        temperature=1.0,
        batch_size=16,
        stop_tokens=frozenset(range(6)),
        return_routes=False,
    )
    with layout():
        chunks = megatron_model(config)
        plan = apply_recipe(chunks, "nvfp4-rl", quiet=True, bitwise=True)
        described = AutoConfig.for_model(**config), describe_model(config)
        sampler = BuiltInSampler(*described, plan, current_device(), bitwise=True)
        with WeightSync(chunks, plan, [InProcessEngine(sampler)], config) as sync:
            sync.update()
    with ThreadPoolExecutor(1) as other_thread:  # which captures nothing
        eager = other_thread.submit(sampler.generate, requests, settings).result()
    reserved = []
    for _ in range(20):
        assert sampler.generate(requests, settings) == eager
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[4]


def test_a_context_rank_s_late_queries_see_all_earlier_keys():
    attention = CausalAttention(SimpleNamespace(context_parallel_size=1))
    query, key, value = (torch.randn(96, 1, heads, 64, device="cuda").bfloat16() for heads in (8, 2, 2))
    torch.testing.assert_close(
        attention._attend(query[64:], key, value), attention(query, key, value)[64:], atol=0.02, rtol=0.02
    )


@pytest.mark.parametrize("attend", ["trainer", "bitwise gradient"])
def test_attention_stays_away_from_cudnn_which_plans_anew_for_each_length(attend):
    torch.backends.cuda.enable_cudnn_sdp(True)
    tensors = [torch.randn(96, heads, 128, device="cuda").bfloat16().requires_grad_() for heads in (8, 2, 2)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        if attend == "trainer":
            out = CausalAttention(SimpleNamespace(context_parallel_size=1))(*(t[:, None] for t in tensors))
        else:
            out = WholeSequences((40, 56)).attend(*tensors, 0.1)
        out.sum().backward()
    names = " ".join(event.name for event in profile.events())
    assert "flash_attention_backward" in names and "cudnn" not in names
