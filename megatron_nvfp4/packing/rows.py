"""Moves a weight's rows between Megatron's order and the canonical one."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from megatron_nvfp4.models.weight_names import RowOrder


def join_shards(shards: Sequence[Tensor], dim: int | None, order: RowOrder | None) -> Tensor:
    """The canonical form, from each rank's values, codes or scales. `dim` counts from the end."""
    whole = shards[0] if len(shards) == 1 else torch.cat(list(shards), dim or 0)
    rows = megatron_rows(order, len(shards), whole.device)
    return whole if rows is None else whole.index_select(dim or 0, rows)


@cache
def megatron_rows(order: RowOrder | None, ranks: int, device: torch.device) -> Tensor | None:
    """Where each canonical row lies in the ranks' concatenated shards. None if no row moves."""
    if order is None:
        return None
    numbers = torch.arange(sum(order.pieces), device="cpu")
    pieces = list(numbers.split(order.pieces))
    in_megatron, canonical = _interleaved(pieces, order.megatron_groups or ranks), []
    for rows, groups in order.tensors:
        taken: list[Tensor] = []
        while sum(map(len, taken)) < rows:
            taken.append(pieces.pop(0))
        canonical.append(_interleaved(taken, groups))
    places = in_megatron.argsort()[torch.cat(canonical)]
    return None if places.equal(numbers) else places.to(device)


def _interleaved(pieces: list[Tensor], groups: int) -> Tensor:
    return torch.cat([piece.view(groups, -1) for piece in pieces], 1).flatten()
