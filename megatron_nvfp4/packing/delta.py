"""Finds the bytes of a tensor that changed, and writes them into another copy, on the tensors' device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.packing.windows import Window

CHANGE_TYPES = (torch.uint8, torch.uint8, torch.int16, torch.int64)
_SHORT, _MEDIUM = 255, 32767
_WORD = 8


class Changes(NamedTuple):
    """The new bytes themselves, so that applying them twice does no harm, and the distance to each.

    A distance counts from the changed byte before. The largest value of `short` says that it is the next
    of `medium`, and the largest there that it is the next of `long`.
    """

    values: Tensor
    short: Tensor
    medium: Tensor
    long: Tensor

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)

    def positions(self) -> Tensor:
        gaps = self.medium.long()
        if len(self.long):
            gaps.masked_scatter_(self.medium == _MEDIUM, self.long)
        short = self.short.long()
        return (short.masked_scatter_(self.short == _SHORT, gaps) if len(gaps) else short).cumsum_(0)


class Located(NamedTuple):
    """Changes with their distances summed, so that applying them is one write."""

    values: Tensor
    places: Tensor

    @classmethod
    def of(cls, changes: Changes, nbytes: int) -> "Located":
        return cls(changes.values, changes.positions().to(torch.int32 if nbytes < 2**31 else torch.int64))

    def positions(self) -> Tensor:
        return self.places.long()


def find_changes(new: Tensor, old: Tensor) -> Changes | None:
    """Of two contiguous tensors of bytes. None if the changes would be no smaller than `new` itself."""
    return find_changes_in(new.view(-1), old.view(-1), [slice(0, new.numel())])[0]


def find_changes_in(new: Tensor, old: Tensor, spans: Sequence[slice]) -> list[Changes | None]:
    """As `find_changes` for each span, but in as many launches as for one. The gaps between must be equal."""
    aligned = len(new) | int(new.storage_offset()) | int(old.storage_offset())
    unit = 1 if aligned % _WORD else _WORD
    # Few words change, so only those are looked at byte by byte.
    new_words, old_words = (side.view(torch.int64) if unit == _WORD else side for side in (new, old))
    words = (new_words != old_words).nonzero().view(-1)
    if not len(words):
        return [Changes(*(new.new_empty(0, dtype=dtype) for dtype in CHANGE_TYPES))] * len(spans)
    dense = 2 * unit * len(words) >= len(new)
    if dense and len(spans) > 1:  # positions take far more memory than the bytes do
        return [find_changes(new[span], old[span]) for span in spans]
    candidates = new_words[words].view(torch.uint8)
    differs = candidates != old_words[words].view(torch.uint8)
    if dense and 2 * int(differs.count_nonzero()) >= len(new):
        return [None]
    found = differs.nonzero().view(-1)
    positions = (found % unit).add_(words[found // unit], alpha=unit)
    starts = torch.tensor([span.start for span in spans]).to(new.device)
    before = starts[torch.bucketize(positions, starts[1:], right=True)]
    torch.maximum(before[1:], positions[:-1], out=before[1:])
    gaps = before.neg_().add_(positions)
    medium = (gaps >= _SHORT).nonzero().view(-1)
    wider = gaps[medium]
    long = (wider >= _MEDIUM).nonzero().view(-1)
    first_short = torch.searchsorted(positions, starts[1:])
    first_medium = torch.searchsorted(medium, first_short)
    cuts = torch.stack([first_short, first_short, first_medium, torch.searchsorted(long, first_medium)])
    short = gaps.clamp_(max=_SHORT).to(torch.uint8)
    parts = candidates[found], short, wider.clamp(max=_MEDIUM).to(torch.int16), wider[long]
    split = (part.tensor_split(cut) for part, cut in zip(parts, cuts.tolist(), strict=True))
    return [
        changes if changes.nbytes < span.stop - span.start else None
        for changes, span in zip(map(Changes, *split), spans, strict=True)
    ]


def apply_changes(changes: Changes | Located, changed: Window, target: Tensor, held: Window) -> None:
    """Writes into `target`, the bytes of `held`, those of the changes to `changed` that fall there."""
    shared = changed.overlap(held)
    if shared is None:
        return
    positions, values = changes.positions(), changes.values
    if shared != changed:
        inside, moved = torch.ones_like(values, dtype=torch.bool), torch.zeros_like(positions)
        places = torch.unravel_index(positions, changed.shape)
        for place, span in zip(places, shared.within(changed), strict=True):
            inside &= (place >= span.start) & (place < span.stop)
            moved = moved * (span.stop - span.start) + place - span.start
        positions, values = moved[inside], values[inside]
    target[shared.within(held)].put_(positions, values)
