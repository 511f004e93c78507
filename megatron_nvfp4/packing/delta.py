"""Finds the bytes of a tensor that changed, and writes them into another copy, on the tensors' device."""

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


def find_changes(new: Tensor, old: Tensor) -> Changes | None:
    """Of two contiguous tensors of bytes. None if the changes would be no smaller than `new` itself."""
    new, old = new.view(-1), old.view(-1)
    unit = (
        1 if any(size % _WORD for size in (len(new), new.storage_offset(), old.storage_offset())) else _WORD
    )
    # Few words change, so only those are looked at byte by byte.
    new_words, old_words = (side.view(torch.int64) if unit == _WORD else side for side in (new, old))
    words = (new_words != old_words).nonzero().view(-1)
    if not len(words):
        return Changes(*(new.new_empty(0, dtype=dtype) for dtype in CHANGE_TYPES))
    candidates = new_words[words].view(torch.uint8)
    differs = candidates != old_words[words].view(torch.uint8)
    if 2 * len(differs) >= len(new) and 2 * int(differs.count_nonzero()) >= len(new):
        return None
    found = differs.nonzero().view(-1)
    positions = (found % unit).add_(words[found // unit], alpha=unit)
    gaps = positions.diff(prepend=positions.new_zeros(1))
    wider = gaps[gaps >= _SHORT]
    changes = Changes(
        candidates[found],
        gaps.clamp_(max=_SHORT).to(torch.uint8),
        wider.clamp(max=_MEDIUM).to(torch.int16),
        wider[wider >= _MEDIUM],
    )
    return changes if changes.nbytes < len(new) else None


def apply_changes(changes: Changes, changed: Window, target: Tensor, held: Window) -> None:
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
