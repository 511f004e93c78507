"""`train` and `ablate` where the trainer and the built-in sampler share one GPU."""

from types import SimpleNamespace

import pytest
import torch

from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.study.ablate.design import design_ablation
from megatron_nvfp4.study.ablate.running import run_ablation
from megatron_nvfp4.study.ablate.summary import SpikeRule
from megatron_nvfp4.trainer.build.attention import CausalAttention
from megatron_nvfp4.trainer.ranks import free_memory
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


def test_a_context_rank_s_late_queries_see_all_earlier_keys():
    attention = CausalAttention(SimpleNamespace(context_parallel_size=1))
    query, key, value = (torch.randn(96, 1, heads, 64, device="cuda").bfloat16() for heads in (8, 2, 2))
    torch.testing.assert_close(
        attention._attend(query[64:], key, value), attention(query, key, value)[64:], atol=0.02, rtol=0.02
    )
