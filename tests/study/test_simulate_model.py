"""The schedule and the costs, against closed forms."""

import random
from itertools import pairwise

import numpy as np
import pytest
from pytest import approx

from megatron_nvfp4.models import describe_model
from megatron_nvfp4.recipe import load_recipe
from megatron_nvfp4.study.simulate.config import Rollout, load_simulation
from megatron_nvfp4.study.simulate.costs import Costs, DoesNotFit
from megatron_nvfp4.study.simulate.schedule import Batch, Schedule, play, steady_state
from megatron_nvfp4.study.simulate.workload import describe_workload, draw_lengths
from tests.models.configs import small_config

# Qwen3-30B-A3B, from its config.
EXPERTS = 48 * 128 * 3 * 2048 * 768
OTHERS = 48 * 2048 * (2 * 4096 + 2 * 512 + 128) + 151936 * 2048
CACHE_BYTES = 48 * 2 * 512 * 2


@pytest.fixture(scope="module")
def qwen():
    return describe_model(load_simulation(None).model)


def costs(shapes, recipe, lengths, *settings, gpu="h100"):
    simulation = load_simulation(None, settings, gpu=gpu)
    return Costs(simulation, describe_workload(load_recipe(recipe), shapes), np.array([lengths], float))


@pytest.mark.parametrize(("sample", "train"), [(3, 5), (9, 2)])
@pytest.mark.parametrize("interval", [1, 2, 5])
def test_constant_batches_give_the_closed_forms(sample, train, interval):
    def step_seconds(bound, stale=0):
        steady = steady_state([Batch(10, sample, train, stale)], 1, Schedule(bound, interval))
        assert steady.staleness == approx(dict.fromkeys(range(bound - interval + 1, bound + 1), 1 / interval))
        assert steady.tokens_per_second == approx(10 / steady.step_seconds)
        return steady.step_seconds

    assert step_seconds(interval - 1) == approx(
        (1 + sample + train + (interval - 1) * max(sample, train)) / interval
    )
    for bound in (interval, interval + 3):
        assert step_seconds(bound) == approx(1 / interval + max(sample, train))
        assert step_seconds(bound, stale=1) == approx(1 / interval + max(sample, train + 1))


def test_uneven_batches_sum_when_synchronous_and_pair_up_when_overlapped():
    batches = [Batch(1, 1, 2, 100), Batch(1, 7, 4, 100), Batch(1, 3, 6, 100)]
    assert steady_state(batches, 1, Schedule(0, 1)).step_seconds == approx(1 + 23 / 3)
    unscored = [batch._replace(stale_seconds=0) for batch in batches]
    pairs = max(2, 7) + max(4, 3) + max(6, 1)
    assert steady_state(unscored, 1, Schedule(1, 1)).step_seconds == approx(1 + pairs / 3)


def test_a_batch_is_rescored_before_the_weights_that_sampled_it_go():
    timeline = play([Batch(1, 1, 1, 10)] * 4, 0, Schedule(2, 1))
    assert [span.seconds for span in timeline.training] == [1, 21, 11, 1]


def test_random_runs_keep_the_bound_and_the_order_of_events():
    generator = random.Random(0)
    for _ in range(200):
        interval = generator.randint(1, 5)
        bound = interval - 1 + generator.randint(0, 4)
        batches = [
            Batch(1, *(generator.expovariate(1) for _ in range(3))) for _ in range(generator.randint(1, 25))
        ]
        timeline = play(batches, generator.uniform(0.01, 1), Schedule(bound, interval))
        for number, (sampled, trained) in enumerate(zip(timeline.sampling, timeline.training, strict=True)):
            # Staleness from the clock alone: the steps that the last sync before sampling had seen.
            sync = max(span for span in timeline.syncs if span.end <= sampled.start)
            seen = sum(span.end <= sync.start for span in timeline.training)
            assert 0 <= number - seen == timeline.staleness[number] <= bound
            assert sampled.end <= trained.start
        for side in (timeline.sampling, timeline.training):
            assert all(one.end <= two.start for one, two in pairwise(sorted(side + timeline.syncs)))


def test_lengths_are_seeded_and_have_their_mean_after_the_cut():
    rollout = Rollout(response_tokens=900, max_new_tokens=1000, spread=1)
    lengths = draw_lengths(rollout, 4, seed=1)
    assert (lengths.mean(), lengths.max()) == (approx(900, abs=0.5), 1000) and lengths.min() < 500
    assert (lengths == draw_lengths(rollout, 4, 1)).all() and (lengths != draw_lengths(rollout, 4, 2)).any()
    assert (draw_lengths(Rollout(response_tokens=7, spread=0), 1, 0) == 7).all()


@pytest.mark.parametrize("cache_tokens", [100_000, 250])
def test_sampling_equals_a_sum_over_tokens(qwen, cache_tokens):
    """Two engines; the slower holds the lengths 100, 60 and 30."""
    memory_gib = (2 * qwen.parameters + cache_tokens * CACHE_BYTES) / 2**30
    settings = [
        f"assumptions={{gpus_per_node: 2, memory_gib: {memory_gib}, sampler_memory_share: 1}}",
        "assumptions.bf16_tflops=1e9",
        "rollout={prompt_tokens: 100, response_tokens: 50, max_new_tokens: 100}",
    ]
    expected, bandwidth = 0, 3350e9 * 0.8
    for position in range(100):
        live = sum(length > position for length in (100, 60, 30))
        cached = live * (100 + position + 0.5)
        turns = max(cached / cache_tokens, 1)
        weights = 2 * (OTHERS + EXPERTS * (1 - (120 / 128) ** (live / turns)))
        expected += turns * (48 * 50e-6 + weights / bandwidth) + cached * CACHE_BYTES / bandwidth
    timings = costs(qwen, "bf16", [60, 5, 100, 9, 30], *settings).timings(64, 1)
    assert timings.batches[0].sample_seconds == approx(expected, rel=2e-3)


def test_training_and_sync_follow_from_operations_and_bytes(qwen):
    flops = 1200 * 2 * (OTHERS + EXPERTS / 16) + 1200**2 / 2 * 48 * 4 * 4096
    forward = flops / (16 * 989e12 * 0.12)
    timings = costs(qwen, "bf16", [1000]).timings(2, 1)
    assert timings.batches[0][2:] == approx((4 * forward, forward))
    assert timings.sync_seconds == approx(0.5 + 2 * qwen.parameters / 25e9)
    packed = costs(qwen, "nvfp4-rl", [1000])
    assert packed.timings(2, 1).sync_seconds == approx(0.5 + 24.53 * 2**30 / 25e9, rel=1e-3)
    offload = packed.timings(2, 2, colocated=True).sync_seconds - packed.timings(2, 1).sync_seconds
    assert offload == approx(2 * 18 * qwen.parameters / 16 / 64e9)


def test_only_4_bit_activations_on_blackwell_multiply_faster(qwen):
    def forward(recipe, gpu):
        no_overhead = "assumptions.nvfp4_training_overhead=0"
        return costs(qwen, recipe, [1000], no_overhead, gpu=gpu).timings(2, 1).batches[0].stale_seconds

    assert forward("nvfp4-rl", "h100") == approx(forward("bf16", "h100"))
    assert forward("nvfp4-w4a16", "b200") == approx(forward("bf16", "b200"))
    saved = 1200 * 2 * EXPERTS / 16 * 40 / 48 * (1 / 2250e12 - 1 / 9000e12) / 0.55 / 16
    assert forward("nvfp4-rl", "b200") == approx(forward("bf16", "b200") - saved)


def test_an_engine_takes_the_fewest_gpus_that_hold_it(qwen):
    small = "assumptions.memory_gib=40"
    assert costs(qwen, "nvfp4-rl", [9], small).timings(4, 1).engine_gpus == 1
    assert costs(qwen, "bf16", [9], small).timings(4, 1).engine_gpus == 2
    with pytest.raises(DoesNotFit, match=r"lacks 23\.6 GiB"):
        costs(qwen, "bf16", [9], small, "engine_gpus=1").timings(4, 1)


def test_tied_heads_and_compressed_caches_are_counted(qwen):
    bf16 = load_recipe("bf16")
    tied = describe_model(qwen.config | {"tie_word_embeddings": True})
    assert describe_workload(bf16, tied).linears == describe_workload(bf16, qwen).linears
    latent = describe_model(small_config("deepseek_v3"))
    width = latent.config["kv_lora_rank"] + latent.config["qk_rope_head_dim"]
    assert describe_workload(bf16, latent).cache_bytes == 2 * width * len(latent.layer_names)


def test_differences_shrink_the_sync_by_each_kind_of_tensor_s_share(qwen):
    given = ["assumptions.sync_fixed_seconds=0", "assumptions.sync_gb_per_second=1"]
    given += ["assumptions.delta_bf16_share=0.5", "assumptions.delta_packed_share=0.1"]
    whole, differences = (
        costs(qwen, "nvfp4-rl", [100], *given, f"delta={delta}").timings(8, 1).sync_seconds
        for delta in (False, True)
    )
    packed = EXPERTS * 40 / 48 * 9 / 16 / 1e9
    assert differences == approx((whole - packed) * 0.5 + packed * 0.1, rel=1e-4)
