"""One RL step's learning: from scored samples to updates."""

from dataclasses import dataclass
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.rl.learner.batching import own_microbatches
from megatron_nvfp4.rl.learner.objective import group_advantages, token_losses
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import MicroBatch, Passes
from megatron_nvfp4.rl.learner.routing_replay import arranged_routes
from megatron_nvfp4.rl.rollouts import Rollouts
from megatron_nvfp4.rl.setup.config import Objective, RunConfig
from megatron_nvfp4.sampler.types import Sample
from megatron_nvfp4.trainer.ranks import current_device


@dataclass(frozen=True)
class TrainingBatch:
    """A step's rollouts, with this replica's microbatches for each update."""

    rollouts: Rollouts
    updates: list[list[MicroBatch]]
    groups_with_signal: int

    @classmethod
    def of(cls, rollouts: Rollouts, config: RunConfig) -> "TrainingBatch":
        """Each update gets the same samples under every parallel layout."""
        rewards = torch.tensor(rollouts.rewards).view(-1, config.rollout.samples_per_prompt)
        advantages = group_advantages(rewards)
        pairs = zip(rollouts.samples, advantages.flatten().tolist(), strict=True)
        size = len(rollouts.samples) // config.optimizer.updates_per_step
        updates = [_micro_batches(update, config) for update in batched(pairs, size)]
        return cls(rollouts, updates, int(advantages.any(1).sum()))

    @property
    def batches(self) -> list[MicroBatch]:
        return [batch for update in self.updates for batch in update]


def learn(
    trainer: Trainer, reference: Passes | None, training_batch: TrainingBatch, objective: Objective
) -> dict[str, Any]:
    """Makes the step's updates, and returns its metrics."""
    if reference is not None:
        reference.record_logprobs(training_batch.updates, "reference")
    if later := training_batch.updates[1:]:  # the first update's own forward gives these
        trainer.passes.record_logprobs(later, "before")

    def losses(batch: MicroBatch, logprobs: Tensor) -> Tensor:
        values = batch.per_token
        return token_losses(
            logprobs,
            before=values.setdefault("before", logprobs.detach()),
            sampler=values["sampler"],
            advantages=values["advantages"],
            reference=values.get("reference"),
            settings=objective,
        )

    norms = [trainer.update(batches, losses) for batches in training_batch.updates]
    applied = [norm for norm in norms if norm is not None]
    rollouts = training_batch.rollouts
    return {
        "reward": sum(rollouts.rewards) / len(rollouts.rewards),
        "grad_norm": sum(applied) / len(applied) if applied else None,
        "skipped_updates": len(norms) - len(applied),
        "groups_with_signal": training_batch.groups_with_signal,
        "response_tokens": sum(len(sample.response) for sample in rollouts.samples),
    }


def _micro_batches(update: tuple[tuple[Sample, float], ...], config: RunConfig) -> list[MicroBatch]:
    lengths = [len(sample.prompt) + len(sample.response) - 1 for sample, _ in update]
    packed = config.optimizer.micro_batch_tokens is not None
    return [
        _micro_batch([update[index] for index in chosen], packed)
        for chosen in own_microbatches(lengths, config.optimizer, config.parallel)
    ]


def _micro_batch(part: list[tuple[Sample, float]], packed: bool) -> MicroBatch:
    batch = MicroBatch.of([(sample.prompt, sample.response) for sample, _ in part], packed)
    values = {
        "sampler": [logprob for sample, _ in part for logprob in sample.logprobs],
        "advantages": [advantage for sample, advantage in part for _ in sample.response],
    }
    batch.per_token |= {name: torch.tensor(flat, device=current_device()) for name, flat in values.items()}
    if routes := [sample.routes for sample, _ in part if sample.routes is not None]:
        batch.routes = arranged_routes(routes, batch.layout)
    return batch
