"""Which part of a checkpoint a rank writes and reads. Every part is a view of a live tensor.

The keys and shapes are Megatron's own. Its way to them gathers the distributed optimizer's whole state on
every rank, which costs 8 bytes of GPU memory and 12 of host memory for each of a rank's parameters.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor


@dataclass(frozen=True)
class Companion:
    """A tensor with a value for each element of a weight: the weight itself, or the optimizer's state."""

    prefix: str
    values: Tensor
    start: int | None = None
    """Where this rank's slice begins in the flattened weight. With None, every replica has all of it."""


class Share:
    """Data-parallel replicas hold equal tensors, so they take turns with them."""

    def __init__(self) -> None:
        self.shards: list[ShardedTensor] = []
        self._turns: list[tuple[Tensor, dist.ProcessGroup, int]] = []
        self._taken: dict[dist.ProcessGroup, list[int]] = {}

    def add(self, entry: Any, companions: Iterable[Companion]) -> None:
        """`entry` is from a model's sharded state dict. Replicas must add theirs in the same order."""
        parts = _parts_of(entry)
        for companion in companions:
            if companion.start is not None or self._takes_turn(companion.values, _replicas_of(entry.data)):
                self.shards += (shard for first, part in parts for shard in _cut(part, first, companion))

    def pass_on(self) -> None:
        """After a load, gives each replica what the others have read."""
        for values, group, owner in self._turns:
            dist.broadcast(values.detach(), group=group, group_src=owner)

    def _takes_turn(self, values: Tensor, group: dist.ProcessGroup) -> bool:
        if group.size() == 1:
            return True
        taken = self._taken.setdefault(group, [0] * group.size())
        owner = taken.index(min(taken))
        taken[owner] += values.nbytes
        self._turns.append((values, group, owner))
        return owner == group.rank()


def _replicas_of(weight: Tensor) -> dist.ProcessGroup:
    """The ranks over which Megatron's DDP sums this weight's gradient."""
    if getattr(weight, "allreduce", True):
        return parallel_state.get_data_parallel_group(with_context_parallel=True)
    return parallel_state.get_expert_data_parallel_group()


def _parts_of(entry: Any) -> list[tuple[int, ShardedTensor]]:
    """Each with its start in the flattened weight. Megatron stores fused projections apart."""
    parts = entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
    storage = entry.data.untyped_storage().data_ptr()
    if not all(p.data.is_contiguous() and p.data.untyped_storage().data_ptr() == storage for p in parts):
        raise NotImplementedError(f"{entry.key} is not stored as runs of its rows.")
    return [(part.data.storage_offset() - entry.data.storage_offset(), part) for part in parts]


def _cut(part: ShardedTensor, first: int, companion: Companion) -> Iterator[ShardedTensor]:
    flat, held_from = companion.values.detach().view(-1), companion.start or 0
    start, stop = max(first, held_from), min(first + part.data.numel(), held_from + len(flat))
    for corner, shape in boxes(part.local_shape, start - first, stop - first):
        data = flat[start - held_from :][: math.prod(shape)].view(shape)
        start += data.numel()
        offsets = zip(part.global_offset, (0,) * part.prepend_axis_num + corner, strict=True)
        yield replace(
            part,
            key=companion.prefix + part.key,
            data=data,
            dtype=data.dtype,
            local_shape=shape,
            global_offset=tuple(map(sum, offsets)),
            axis_fragmentations=part.axis_fragmentations if companion.start is None else None,
            replica_id=(*part.replica_id[:2], 0),  # the last is the data-parallel rank
        )


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The corners and shapes that cover these elements of a flattened tensor, in their order."""
    row_size = math.prod(shape[1:])
    while start < stop:
        row, inside = divmod(start, row_size)
        if not inside and (rows := (stop - start) // row_size):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row_size
        else:
            end = min(stop - row * row_size, row_size)
            yield from (((row, *corner), (1, *box)) for corner, box in boxes(shape[1:], inside, end))
            start = row * row_size + end
