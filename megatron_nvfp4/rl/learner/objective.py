"""GRPO's arithmetic, on flat tensors with one entry for each response token."""

import torch
from torch import Tensor

from megatron_nvfp4.rl.setup.config import Objective


def group_advantages(rewards: Tensor) -> Tensor:
    """`rewards` is [prompts, samples]. A group whose rewards are all equal teaches nothing."""
    rewards = rewards.double()
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).float()


def token_losses(
    logprobs: Tensor,
    *,
    before: Tensor,
    sampler: Tensor,
    advantages: Tensor,
    settings: Objective,
    reference: Tensor | None = None,
) -> Tensor:
    """Each token's loss. `before` holds its logprob before this step's updates, `sampler` the one that it
    was drawn with, and `reference` the starting policy's.

    The clip limits how far one step moves the policy. The importance weight corrects for the difference
    between the trainer and the sampler.
    """
    ratio = (logprobs - before).exp()
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    weight = (before - sampler).exp().clamp(max=settings.importance_cap)
    losses = -weight * torch.minimum(ratio * advantages, clipped * advantages)
    if reference is None:
        return losses
    return losses + settings.kl_coefficient * kl_estimate(logprobs, reference)


def kl_estimate(source: Tensor, other: Tensor) -> Tensor:
    """Averaged over tokens drawn from `source`, this is KL(source || other); no term is negative."""
    difference = other - source
    return difference.expm1() - difference
