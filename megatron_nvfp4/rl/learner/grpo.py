"""One RL step's learning: from scored samples to updates."""

import math
from dataclasses import dataclass
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.rl.learner.batching import own_microbatches
from megatron_nvfp4.rl.learner.objective import group_advantages, is_clipped, length_penalty, token_losses
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import MicroBatch, Passes
from megatron_nvfp4.rl.learner.routing_replay import arranged_routes
from megatron_nvfp4.rl.rollouts import Rollouts
from megatron_nvfp4.rl.sampling import Outcome
from megatron_nvfp4.rl.setup.config import Objective, Optimizer, Rollout
from megatron_nvfp4.sampler.types import Sample
from megatron_nvfp4.trainer.ranks import current_device


@dataclass(frozen=True)
class _Example:
    sample: Sample
    advantage: float
    kept: bool
    """Whether its tokens count in the loss."""


@dataclass(frozen=True)
class TrainingBatch:
    """A step's rollouts, with this replica's microbatches for each update."""

    rollouts: Rollouts
    updates: list[list[MicroBatch]]
    groups_with_signal: int

    @property
    def batches(self) -> list[MicroBatch]:
        return [batch for update in self.updates for batch in update]


@dataclass(frozen=True)
class Batching:
    rollout: Rollout
    objective: Objective
    optimizer: Optimizer
    parallel: Parallelism

    def prepare(self, rollouts: Rollouts) -> TrainingBatch:
        """Each update gets the same samples under every parallel layout."""
        rewards = torch.tensor([self._shaped_reward(outcome) for outcome in rollouts.outcomes])
        advantages = group_advantages(rewards.view(-1, self.rollout.samples_per_prompt))
        masks = self.objective.mask_truncated
        examples = [
            _Example(
                outcome.sample, advantage, outcome.reward is not None and not (masks and outcome.truncated)
            )
            for outcome, advantage in zip(rollouts.outcomes, advantages.flatten().tolist(), strict=True)
        ]
        size = len(examples) // self.optimizer.updates_per_step
        updates = [self._micro_batches(update) for update in batched(examples, size)]
        return TrainingBatch(rollouts, updates, int(advantages.any(1).sum()))

    def _shaped_reward(self, outcome: Outcome) -> float:
        if outcome.reward is None:
            return math.nan
        length = len(outcome.sample.response)
        return outcome.reward - length_penalty(length, self.rollout.max_new_tokens, self.objective)

    def _micro_batches(self, update: tuple[_Example, ...]) -> list[MicroBatch]:
        lengths = [len(example.sample.prompt) + len(example.sample.response) - 1 for example in update]
        packed = self.optimizer.micro_batch_tokens is not None
        return [
            _micro_batch([update[index] for index in chosen], packed)
            for chosen in own_microbatches(lengths, self.optimizer, self.parallel)
        ]


def learn(
    trainer: Trainer,
    reference: Passes | None,
    training_batch: TrainingBatch,
    objective: Objective,
    lr_factor: float = 1.0,
) -> dict[str, Any]:
    """Makes the step's updates, and returns its metrics."""
    if reference is not None:
        reference.record_logprobs(training_batch.updates, "reference")
    if later := training_batch.updates[1:]:  # the first update's own forward gives these
        trainer.passes.record_logprobs(later, "before")

    def losses(batch: MicroBatch, logprobs: Tensor) -> Tensor:
        values = batch.per_token
        before = values.setdefault("before", logprobs.detach())
        values["clipped"] = (
            is_clipped(logprobs.detach(), before, values["advantages"], objective) & values["kept"]
        )
        return values["kept"] * token_losses(
            logprobs,
            before=before,
            sampler=values["sampler"],
            advantages=values["advantages"],
            reference=values.get("reference"),
            settings=objective,
            lengths=batch.lengths,
        )

    norms = [trainer.update(batches, losses, lr_factor) for batches in training_batch.updates]
    applied = [norm for norm in norms if norm is not None]
    return {
        "grad_norm": sum(applied) / len(applied) if applied else None,
        "skipped_updates": len(norms) - len(applied),
        "groups_with_signal": training_batch.groups_with_signal,
        "response_tokens": sum(len(outcome.sample.response) for outcome in training_batch.rollouts.outcomes),
    }


def _micro_batch(examples: list[_Example], packed: bool) -> MicroBatch:
    samples = [example.sample for example in examples]
    batch = MicroBatch.of([(sample.prompt, sample.response) for sample in samples], packed)
    values = {
        "sampler": [logprob for sample in samples for logprob in sample.logprobs],
        "advantages": [example.advantage for example in examples for _ in example.sample.response],
        "kept": [example.kept for example in examples for _ in example.sample.response],
    }
    batch.per_token |= {name: torch.tensor(flat, device=current_device()) for name, flat in values.items()}
    if routes := [sample.routes for sample in samples if sample.routes is not None]:
        batch.routes = arranged_routes(routes, batch.layout)
    return batch
