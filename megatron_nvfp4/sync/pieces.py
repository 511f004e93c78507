"""Says where the bytes of a rank's portion belong in the checkpoint's tensors, and who holds them there."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.packing.modelopt import field_name, stored_fields
from megatron_nvfp4.packing.rows import megatron_rows
from megatron_nvfp4.packing.windows import Window, as_bytes
from megatron_nvfp4.sync.portions import Portion

# An engine's place among the engines, and one of its ranks.
type Recipient = tuple[int, int]


class Piece(NamedTuple):
    """A window that lies wholly inside or wholly outside whatever any engine rank holds."""

    window: Window
    field: str
    source: tuple[slice, slice | Tensor, slice]
    inside: tuple[Window, ...]
    recipients: frozenset[Recipient]

    def take(self, packed: Mapping[str, Tensor]) -> Tensor:
        return as_bytes(packed[self.field])[self.source]


class Audience:
    def __init__(self, engines: Mapping[int, Sequence[Sequence[Window]]]) -> None:
        self._holders: dict[str, dict[Window, set[Recipient]]] = defaultdict(lambda: defaultdict(set))
        for engine, ranks in engines.items():
            for rank, windows in enumerate(ranks):
                for window in windows:
                    self._holders[window.name][window].add((engine, rank))

    def pieces(self, portion: Portion, device: torch.device) -> Iterator[Piece]:
        for window, field, rows in _windows(portion):
            holders = self._holders[window.name]
            for part in window.cut(holders):
                experts, span, columns = part.within(window)
                inside = tuple(held for held in holders if held.overlap(part))
                recipients = frozenset(recipient for held in inside for recipient in holders[held])
                yield Piece(part, field, (experts, _index(rows[span], device), columns), inside, recipients)


def _windows(portion: Portion) -> Iterator[tuple[Window, str, Tensor]]:
    """Each with its field, and with the portion's row that each of its rows comes from."""
    block, shard = portion.block, portion.shard
    experts = block.weight.experts or range(1)
    by_rows = block.shard_dim in (None, -len(block.shard_shape))
    canonical = torch.arange(portion.rows.start, portion.rows.stop) + by_rows * shard * block.shard_shape[0]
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
            whole = Window.whole(field_name(name, field), stored).along(0, experts.start, experts.stop)
            if not stored.shape:
                if shard == portion.rows.start == 0:
                    yield whole, field, torch.arange(1)
                continue
            if not by_rows:
                width = whole.shape[2] // len(block.owners)
                whole = whole.along(2, shard * width, (shard + 1) * width)
            for first, last in pairwise(starts):
                yield whole.along(1, int(rows[first]), int(rows[last - 1]) + 1), field, sources[first:last]


def _index(rows: Tensor, device: torch.device) -> slice | Tensor:
    return slice(int(rows[0]), int(rows[-1]) + 1) if (rows.diff() == 1).all() else rows.to(device)
