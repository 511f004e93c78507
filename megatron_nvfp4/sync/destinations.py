"""Says where the bytes of a rank's task belong in the checkpoint's tensors, and who holds them there."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.packing.modelopt import field_name, stored_fields
from megatron_nvfp4.packing.rows import megatron_rows
from megatron_nvfp4.sync.pack_tasks import PackTask
from megatron_nvfp4.transfer.regions import Region, as_bytes
from megatron_nvfp4.transfer.sender import EngineRank


class RoutedRegion(NamedTuple):
    """A region that lies wholly inside or wholly outside whatever any engine rank holds."""

    region: Region
    field: str
    source: tuple[slice, slice | Tensor, slice]
    inside: tuple[Region, ...]
    engine_ranks: frozenset[EngineRank]

    def take(self, packed: Mapping[str, Tensor]) -> Tensor:
        return as_bytes(packed[self.field])[self.source]


class Destinations:
    def __init__(self, engines: Mapping[int, Sequence[Sequence[Region]]]) -> None:
        self._holders: dict[str, dict[Region, set[EngineRank]]] = defaultdict(lambda: defaultdict(set))
        for engine, ranks in engines.items():
            for rank, regions in enumerate(ranks):
                for region in regions:
                    self._holders[region.name][region].add((engine, rank))

    def routed_regions(self, task: PackTask, device: torch.device) -> Iterator[RoutedRegion]:
        for region, field, rows in _regions(task):
            holders = self._holders[region.name]
            for part in region.cut(holders):
                experts, span, columns = part.within(region)
                inside = tuple(held for held in holders if held.overlap(part))
                engine_ranks = frozenset(engine_rank for held in inside for engine_rank in holders[held])
                yield RoutedRegion(
                    part, field, (experts, _index(rows[span], device), columns), inside, engine_ranks
                )


def _regions(task: PackTask) -> Iterator[tuple[Region, str, Tensor]]:
    """Each with its field, and with the task's row that each of its rows comes from."""
    block, shard = task.block, task.shard
    experts = block.weight.experts or range(1)
    by_rows = block.shard_dim in (None, -len(block.shard_shape))
    canonical = torch.arange(task.rows.start, task.rows.stop) + by_rows * shard * block.shard_shape[0]
    places = megatron_rows(block.order, len(block.owners) if by_rows else 1, canonical.device)
    canonical, local = (canonical if places is None else places.argsort()[canonical]).sort()
    offset = 0
    for name, shape in block.parts.items():
        # Megatron's padding of the vocabulary falls in no part.
        kept = (canonical >= offset) & (canonical < offset + shape[0])
        rows, sources = canonical[kept] - offset, local[kept]
        starts = [0, *((rows.diff() != 1).nonzero().view(-1) + 1).tolist(), len(rows)] if len(rows) else []
        offset += shape[0]
        for field, stored in stored_fields(shape, block.format, block.float32).items():
            whole = Region.whole(field_name(name, field), stored).along(0, experts.start, experts.stop)
            if not stored.shape:
                if shard == task.rows.start == 0:
                    yield whole, field, torch.arange(1)
                continue
            if not by_rows:
                width = whole.shape[2] // len(block.owners)
                whole = whole.along(2, shard * width, (shard + 1) * width)
            for first, last in pairwise(starts):
                yield whole.along(1, int(rows[first]), int(rows[last - 1]) + 1), field, sources[first:last]


def _index(rows: Tensor, device: torch.device) -> slice | Tensor:
    return slice(int(rows[0]), int(rows[-1]) + 1) if (rows.diff() == 1).all() else rows.to(device)
