"""Finds the bytes of a tensor that changed, and writes them into another copy, on the tensors' device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.transfer.regions import Region

CHANGE_TYPES = (torch.uint8, torch.uint8, torch.int16, torch.int64)
_SHORT, _MEDIUM = 255, 32767
_WORD = 8
_BYTES_A_WORD_AT_ONCE, _FEWEST_WORDS_AT_ONCE = 256, 2**17


class Delta(NamedTuple):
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


class IndexedDelta(NamedTuple):
    """A delta with its distances summed, so that applying it is one write."""

    values: Tensor
    places: Tensor

    @classmethod
    def of(cls, changes: Delta, nbytes: int) -> "IndexedDelta":
        return cls(changes.values, changes.positions().to(torch.int32 if nbytes < 2**31 else torch.int64))

    def positions(self) -> Tensor:
        return self.places.long()


def find_changes(new: Tensor, old: Tensor) -> Delta | None:
    """Of two contiguous tensors of bytes. None if the changes would be no smaller than `new` itself."""
    return find_changes_in(new.view(-1), old.view(-1), [slice(0, new.numel())])[0]


def find_changes_in(new: Tensor, old: Tensor, spans: Sequence[slice]) -> list[Delta | None]:
    """As `find_changes` for each span, but in as many launches as for one. The gaps between must be equal."""
    aligned = len(new) | int(new.storage_offset()) | int(old.storage_offset())
    unit = 1 if aligned % _WORD else _WORD
    # Few words change, so only those are looked at byte by byte.
    new_words, old_words = (side.view(torch.int64) if unit == _WORD else side for side in (new, old))
    words = (new_words != old_words).nonzero().view(-1)
    if not len(words):
        return [Delta(*(new.new_empty(0, dtype=dtype) for dtype in CHANGE_TYPES))] * len(spans)
    starts = torch.tensor([span.start for span in spans]).to(new.device)
    pieces, last, changed = [], starts.new_zeros(1), 0
    cuts = starts.new_zeros(len(CHANGE_TYPES), len(spans) - 1)
    if len(spans) > 1 and 2 * unit * len(words) >= len(new):  # some spans will be cheaper to send whole
        del words
        return [find_changes(new[span], old[span]) for span in spans]
    # Positions take about 40 times the memory of the bytes, so only a part of them exists at a time.
    for some in words.split(max(len(new) // _BYTES_A_WORD_AT_ONCE, _FEWEST_WORDS_AT_ONCE)):
        candidates = new_words[some].view(torch.uint8)
        found = (candidates != old_words[some].view(torch.uint8)).nonzero().view(-1)
        changed += len(found)
        if len(spans) == 1 and 2 * changed >= len(new):
            return [None]
        positions = (found % unit).add_(some[found // unit], alpha=unit)
        before = starts[torch.bucketize(positions, starts[1:], right=True)]
        torch.maximum(before, torch.cat([last, positions[:-1]]), out=before)
        gaps, last = before.neg_().add_(positions), positions[-1:].clone()
        medium = (gaps >= _SHORT).nonzero().view(-1)
        wider = gaps[medium]
        long = (wider >= _MEDIUM).nonzero().view(-1)
        first_short = torch.searchsorted(positions, starts[1:])
        first_medium = torch.searchsorted(medium, first_short)
        cuts += torch.stack([first_short, first_short, first_medium, torch.searchsorted(long, first_medium)])
        short = gaps.clamp_(max=_SHORT).to(torch.uint8)
        pieces.append((candidates[found], short, wider.clamp(max=_MEDIUM).to(torch.int16), wider[long]))
    parts = map(torch.cat, zip(*pieces, strict=True))
    split = (part.tensor_split(cut) for part, cut in zip(parts, cuts.tolist(), strict=True))
    return [
        changes if changes.nbytes < span.stop - span.start else None
        for changes, span in zip(map(Delta, *split), spans, strict=True)
    ]


def apply_changes(changes: Delta | IndexedDelta, changed: Region, target: Tensor, held: Region) -> None:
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
