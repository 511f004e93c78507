"""Packs one rank's portions, digests them, and finds how they differ from the update before."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_nvfp4.packing.delta import Changes, find_changes
from megatron_nvfp4.packing.digest import Digests
from megatron_nvfp4.packing.pack import pack
from megatron_nvfp4.packing.windows import Window
from megatron_nvfp4.sync.pieces import Audience, Piece
from megatron_nvfp4.sync.portions import Portion
from megatron_nvfp4.sync.survey import Survey


class Owner:
    def __init__(self, survey: Survey, base_device: torch.device | None) -> None:
        """The base copy, from which differences are found, is kept on `base_device`, or not at all."""
        self._survey, self._base_device = survey, base_device
        self._base: dict[Window, Tensor] = {}

    def assign(self, portions: Sequence[Portion], audience: Audience) -> None:
        self._work = [(portion, list(audience.pieces(portion, self._survey.device))) for portion in portions]
        self._pieces = [piece for _, pieces in self._work for piece in pieces]
        windows = {piece.window for piece in self._pieces}
        self._base = {window: data for window, data in self._base.items() if window in windows}

    def pack(self, compare: bool) -> Iterator[tuple[Piece, Tensor, Tensor | Changes]]:
        """Each piece, its bytes, and the smaller of those and its changes. The bytes become the new base."""
        self._digests, place = Digests(len(self._pieces), self._survey.device), 0
        for portion, pieces in self._work:
            packed = self._packed(portion)
            for piece in pieces:
                data, old = piece.take(packed), self._base.get(piece.window)
                self._digests.add(place, data, piece.window.start)
                place += 1
                changes = find_changes(data, old.to(data.device)) if compare and old is not None else None
                if old is None and self._base_device is not None:
                    self._base[piece.window] = data.to(self._base_device, copy=True)
                elif old is not None and (changes is None or len(changes.values)):
                    old.copy_(data)
                yield piece, data, data if changes is None else changes

    def digests(self) -> dict[Window, int]:
        """After `pack`: this rank's share of the digest of each window that an engine holds."""
        shares: Counter[Window] = Counter()
        for piece, digest in zip(self._pieces, self._digests.read(), strict=True):
            for window in piece.inside:
                shares[window] += digest
        return shares

    def _packed(self, portion: Portion) -> dict[str, Tensor]:
        block, rows = portion.block, portion.rows
        tensors = self._survey.tensors(block)
        if len(rows) < block.shard_shape[0]:
            tensors = [tensor[rows.start : rows.stop] for tensor in tensors]
        if block.format is None:
            return {"weight": tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)}
        return pack(tensors, block.format, self._survey.amax[block.matrices.start : block.matrices.stop])
