"""Builds a run's policy from its starting weights, and frozen copies of it."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.numerics.warm_up import ExpertLinear, compiling
from megatron_nvfp4.rl.learner.batching import replica_share
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import MicroBatch, Passes
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.setup.config import Optimizer
from megatron_nvfp4.rl.setup.policy_spec import PolicySpec, StartingWeights
from megatron_nvfp4.tasks.sorting import SortingTask
from megatron_nvfp4.trainer.build.initial_weights import fill_weights, random_weights, stored_weights
from megatron_nvfp4.trainer.build.model import build_chunks
from megatron_nvfp4.trainer.checkpoint import load_state
from megatron_nvfp4.trainer.quantize.apply import apply_plan
from megatron_nvfp4.trainer.quantize.numbering import NumberedPlan
from megatron_nvfp4.trainer.ranks import current_device, free_memory
from megatron_nvfp4.trainer.shards import router_corrections

_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def unfilled_policy(policy: PolicySpec, quiet: bool = False) -> list[Any]:
    chunks = _build(policy)
    plan = NumberedPlan(policy.plan, positions_per_layer=1)
    apply_plan(chunks, plan, policy.backend, policy.allow_split_scales, quiet, policy.bitwise)
    return chunks


def compiling_kernels(policy: PolicySpec) -> AbstractContextManager[None]:
    linears = [
        ExpertLinear(*shape, policy.plan.precision(down.layer, module).numerics, module == down.module)
        for down in policy.shapes.linears
        if down.module == "routed_experts.fc2" and down.layer is not None and not down.mtp
        for module, shape in (
            ("routed_experts.fc1", (2 * down.columns, down.rows)),
            (down.module, (down.rows, down.columns)),
        )
    ]
    return compiling(linears, torch.float32 if policy.bitwise else torch.bfloat16, current_device())


def frozen_policy(policy: PolicySpec, like: Passes) -> Passes:
    """A second model under the same plan, which takes no gradients. The caller fills its weights."""
    return replace(
        like, chunks=[chunk.requires_grad_(False) for chunk in unfilled_policy(policy, quiet=True)]
    )


def fill_starting_weights(
    chunks: list[Any], policy: PolicySpec, start: StartingWeights, display: Display
) -> None:
    if start.warm_up is None:
        _fill(chunks, policy, start, display)
        return
    unquantized = _build(policy)
    _fill(unquantized, policy, start, display)
    _warm_up(unquantized, policy, start.warm_up, display)
    copy_weights(unquantized, chunks)
    del unquantized
    free_memory()


def copy_weights(source: list[Any], target: list[Any]) -> None:
    _assign(weights_of(source), target)


def weights_of(chunks: list[Any]) -> list[Tensor]:
    parameters = [parameter.data for chunk in chunks for parameter in chunk.parameters()]
    return parameters + router_corrections(chunks)


def _assign(values: list[Tensor], chunks: list[Any]) -> None:
    for value, weight in zip(values, weights_of(chunks), strict=True):
        weight.copy_(value)


def _build(policy: PolicySpec) -> list[Any]:
    return build_chunks(
        policy.architecture,
        policy.parallel,
        moe_enable_routing_replay=policy.replay_routing,
        **(_RECOMPUTE if policy.recompute else {}),
    )


def _fill(chunks: list[Any], policy: PolicySpec, start: StartingWeights, display: Display) -> None:
    if start.kept:
        _assign(start.kept, chunks)
    elif start.megatron_checkpoint:
        load_state(start.megatron_checkpoint, chunks)
    elif start.hugging_face:
        fill_weights(chunks, policy.shapes, stored_weights(start.hugging_face))
    else:
        display.say("The model is a config without weights, so it starts from random ones.")
        source = random_weights(start.seed, policy.hf_config.initializer_range, current_device())
        fill_weights(chunks, policy.shapes, source)


def _warm_up(chunks: list[Any], policy: PolicySpec, task: SortingTask, display: Display) -> None:
    settings, count = task.settings, policy.parallel.fewest_microbatches
    trainer = Trainer(
        chunks, Optimizer(lr=settings.warmup_lr), policy.architecture.vocab_size, temperature=1.0
    )
    for step in display.track(range(settings.warmup_steps), "Warm-up in BF16"):
        numbers = range(step * settings.warmup_batch_size, (step + 1) * settings.warmup_batch_size)
        pairs = [task.demonstration(number) for number in replica_share(list(numbers))]
        batches = [MicroBatch.of(pairs[first::count]) for first in range(count)]
        share = (step + 1) / settings.warmup_steps
        # The rate rises over the first tenth, then falls to a tenth.
        if trainer.update(batches, lambda _, logprobs: -logprobs, min(10 * share, 1.1 - share)) is None:
            raise RunError(f"The warm-up diverged at step {step + 1}. Lower sorting.warmup_lr.")
