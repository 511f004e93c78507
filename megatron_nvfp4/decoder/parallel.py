"""Tensor and expert parallelism in an engine, with one GPU's bits. Collectives only carry values."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from megatron_nvfp4.decoder.moe import Projection
from megatron_nvfp4.numerics.operators import add_rows


class Group(Protocol):
    """Some of an engine's ranks."""

    world_size: int
    rank_in_group: int

    def all_gather(self, own: Tensor, dim: int, /) -> Tensor: ...

    def all_reduce(self, own: Tensor, /) -> Tensor: ...


def output_projection(x: Tensor, own_outputs: Projection, group: Group) -> Tensor:
    """Each rank has some columns of `x`, and computes some outputs from all columns. So no sum is split."""
    return group.all_gather(own_outputs(group.all_gather(x, -1)), -1)


def shared_out_experts(
    x: Tensor, chosen: Tensor, probs: Tensor,
    results: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]], experts: int, group: Group,
) -> Tensor:  # fmt: skip
    """Every rank has all tokens and its share of the `experts`, whose `results` are `expert_results`."""
    share = experts // group.world_size
    chosen, order = chosen.sort(1)
    local = (chosen % share).where(chosen // share == group.rank_in_group, -1)
    values, rows = results(x, local, probs.gather(1, order))
    # A choice has its result on one rank and zeros on the others, so this sum does not round.
    values = group.all_reduce(add_rows(values, rows.view(-1, 1)))
    return add_rows(values, torch.arange(len(values), dtype=torch.int32, device=x.device).view(chosen.shape))
