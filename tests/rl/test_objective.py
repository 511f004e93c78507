import math

import pytest
import torch

from megatron_nvfp4.rl.learner.objective import (
    group_advantages,
    importance_weights,
    is_clipped,
    kl_estimate,
    length_penalty,
    token_losses,
)
from megatron_nvfp4.rl.setup.config import Objective


def gradient(ratio, advantage, sampler_ratio=1.0, reference=None, **settings):
    """Of one token's loss, by its logprob."""
    before = torch.tensor(-2.0)
    logprob = (before + math.log(ratio)).requires_grad_()
    token_losses(
        logprob,
        before=before,
        sampler=before - math.log(sampler_ratio),
        advantages=torch.tensor(advantage),
        reference=None if reference is None else torch.tensor(reference),
        settings=Objective(**settings),
    ).backward()
    return logprob.grad.item()


def test_advantages_are_standardised_within_each_group():
    advantages = group_advantages(torch.tensor([[1.0, 0, 0, 0], [0.1, 0.1, 0.1, 0.1], [7, 7, 5, 5]]))
    root = 3**0.5 / 2
    expected = torch.tensor([[1.5, -0.5, -0.5, -0.5], [0, 0, 0, 0], [root, root, -root, -root]])
    torch.testing.assert_close(advantages, expected, atol=1e-5, rtol=0)
    assert not advantages[1].any()


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected"),
    [
        (1.0, 2.0, -2.0),
        (1.25, 1.0, -1.25),
        (1.3, 1.0, 0),
        (1.3, -1.0, 1.3),
        (0.75, -1.0, 0),
        (0.75, 1.0, -0.75),
    ],
)
def test_the_clip_stops_only_moves_that_went_far_enough(ratio, advantage, expected):
    assert gradient(ratio, advantage) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("sampler_ratio", "weight"), [(0.5, 0.5), (1.5, 1.5), (40.0, 2.0)])
def test_the_importance_weight_is_truncated_from_above(sampler_ratio, weight):
    assert gradient(1.0, 1.0, sampler_ratio) == pytest.approx(-weight, rel=1e-5)


def test_the_penalty_pulls_towards_the_starting_policy():
    assert gradient(1.0, 0.0, reference=-3.0, kl_coefficient=0.5) == pytest.approx(0.5 * (1 - math.exp(-1)))


def test_the_estimate_averages_to_the_divergence():
    source, other = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    estimate = (source * kl_estimate(source.log(), other.log())).sum()
    torch.testing.assert_close(estimate, (source * (source / other).log()).sum())


def test_a_failed_reward_is_left_out_of_its_group():
    advantages = group_advantages(torch.tensor([[7, math.nan, 5], [1, math.nan, math.nan], [math.nan] * 3]))
    torch.testing.assert_close(advantages, torch.tensor([[0.5**0.5, 0, -(0.5**0.5)], [0, 0, 0], [0, 0, 0]]))


@pytest.mark.parametrize(
    ("level", "mode", "expected"),
    [
        ("token", "cap", [2, 1, 0.5, 1.5, 1]),
        ("token", "mask", [0, 1, 0, 1.5, 1]),
        ("sequence", "cap", [2, 2, 0.5, 0.5, 0.5]),
        ("sequence", "mask", [0, 0, 0, 0, 0]),
        ("geometric", "mask", [3**0.5] * 2 + [0.375 ** (1 / 3)] * 3),
    ],
)
def test_importance_weights_by_token_and_by_response(level, mode, expected):
    settings = Objective(importance_level=level, importance_mode=mode, importance_floor=0.5)
    weights, _ = importance_weights(
        torch.tensor([3, 1, 0.25, 1.5, 1]).log(), torch.zeros(5), settings, [2, 3]
    )
    assert weights.tolist() == pytest.approx(expected)


def test_the_length_penalty_rises_over_the_buffer():
    settings = Objective(overlong_buffer=4, overlong_penalty=2)
    assert [length_penalty(length, 10, settings) for length in (1, 6, 7, 10)] == [0, 0, 0.5, 2]


@pytest.mark.parametrize("ratio", [0.7, 0.9, 1.25, 1.3])
@pytest.mark.parametrize("advantage", [-1.0, 1.0])
def test_a_token_counts_as_clipped_where_its_gradient_is_gone(ratio, advantage):
    clipped = is_clipped(torch.tensor(ratio).log(), torch.tensor(0.0), torch.tensor(advantage), Objective())
    assert clipped == (gradient(ratio, advantage) == 0)
