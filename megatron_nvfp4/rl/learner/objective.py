"""GRPO's arithmetic, on flat tensors with one entry for each response token."""

import torch
from torch import Tensor

from megatron_nvfp4.rl.setup.config import Objective


def group_advantages(rewards: Tensor) -> Tensor:
    """`rewards` is [prompts, samples], with NaN where one failed. A group of equal ones teaches nothing."""
    rewards = rewards.double()
    centred = rewards - rewards.nanmean(1, keepdim=True)
    others = (~rewards.isnan()).sum(1, keepdim=True) - 1
    spread = (centred.square().nansum(1, keepdim=True) / others).sqrt()
    return (centred / (spread + 1e-6)).nan_to_num(0).float()


def length_penalty(length: int, limit: int, settings: Objective) -> float:
    """DAPO's: it rises evenly over the last `overlong_buffer` tokens before the limit."""
    if not settings.overlong_buffer:
        return 0.0
    return (
        settings.overlong_penalty
        * max(0, length - limit + settings.overlong_buffer)
        / settings.overlong_buffer
    )


def importance_weights(
    before: Tensor, sampler: Tensor, settings: Objective, lengths: list[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's correction for the difference between trainer and sampler, and where it was limited.

    `lengths` divides the tokens into responses.
    """
    difference = before - sampler
    if settings.importance_level != "token":
        reduce = torch.sum if settings.importance_level == "sequence" else torch.mean
        responses = difference.split(lengths or [len(difference)])
        difference = torch.cat([reduce(response).expand_as(response) for response in responses])
    ratio = difference.exp()
    limited = (ratio > settings.importance_cap) | (ratio < settings.importance_floor)
    if settings.importance_mode == "mask":
        return ratio.masked_fill(limited, 0), limited
    return ratio.clamp(settings.importance_floor, settings.importance_cap), limited


def token_losses(
    logprobs: Tensor,
    *,
    before: Tensor,
    sampler: Tensor,
    advantages: Tensor,
    settings: Objective,
    reference: Tensor | None = None,
    lengths: list[int] | None = None,
) -> Tensor:
    """Each token's loss. `before` holds its logprob before this step's updates, `sampler` the one that it
    was drawn with, and `reference` the starting policy's.

    The clip limits how far one step moves the policy.
    """
    ratio = (logprobs - before).exp()
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    weight, _ = importance_weights(before, sampler, settings, lengths)
    losses = -weight * torch.minimum(ratio * advantages, clipped * advantages)
    if reference is None:
        return losses
    return losses + settings.kl_coefficient * kl_estimate(logprobs, reference)


def is_clipped(logprobs: Tensor, before: Tensor, advantages: Tensor, settings: Objective) -> Tensor:
    """Where the clip takes a token's gradient away."""
    ratio = (logprobs - before).exp()
    return (ratio > 1 + settings.clip_high) & (advantages > 0) | (ratio < 1 - settings.clip_low) & (
        advantages < 0
    )


def kl_estimate(source: Tensor, other: Tensor) -> Tensor:
    """Averaged over tokens drawn from `source`, this is KL(source || other); no term is negative."""
    difference = other - source
    return difference.expm1() - difference
