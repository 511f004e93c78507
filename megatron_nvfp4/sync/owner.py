"""Packs one rank's portions, digests them, and finds how they differ from the update before."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

from megatron_nvfp4.packing.delta import Changes, find_changes_in
from megatron_nvfp4.packing.digest import Digests
from megatron_nvfp4.packing.pack import pack
from megatron_nvfp4.packing.windows import Window, copy_bytes
from megatron_nvfp4.sync.pieces import Audience, Piece
from megatron_nvfp4.sync.portions import Portion
from megatron_nvfp4.sync.survey import Survey

_ALIGNMENT = 16


@dataclass
class _Run:
    """Portions whose pieces lie in one flat buffer, so that a few launches compare and digest them all."""

    work: list[tuple[Portion, list[Piece]]] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    spans: list[slice] = field(default_factory=list)
    nbytes: int = 0
    base: Tensor | None = None

    def add(self, portion: Portion, pieces: list[Piece]) -> None:
        self.work.append((portion, pieces))
        self.pieces += pieces
        for piece in pieces:
            self.spans.append(slice(self.nbytes, self.nbytes + piece.window.nbytes))
            self.nbytes += piece.window.nbytes + -piece.window.nbytes % _ALIGNMENT

    @property
    def windows(self) -> tuple[Window, ...]:
        return tuple(piece.window for piece in self.pieces)


class Owner:
    def __init__(self, survey: Survey, base_device: torch.device | None, run_bytes: int) -> None:
        """The base copy, from which differences are found, is kept on `base_device`, or not at all."""
        self._survey, self._base_device, self._run_bytes = survey, base_device, run_bytes
        self._runs: list[_Run] = []

    def assign(self, portions: Sequence[Portion], audience: Audience) -> None:
        bases = {run.windows: run.base for run in self._runs}
        self._runs = []
        for portion in portions:
            if pieces := list(audience.pieces(portion, self._survey.device)):
                if not self._runs or self._runs[-1].nbytes + portion.nbytes > self._run_bytes:
                    self._runs.append(_Run())
                self._runs[-1].add(portion, pieces)
        for run in self._runs:
            run.base = bases.get(run.windows)
        self._pieces = [piece for run in self._runs for piece in run.pieces]

    def pack(self, compare: bool) -> Iterator[tuple[Piece, Tensor, Tensor | Changes]]:
        """Each piece, its bytes, and the smaller of those and its changes. The bytes become the new base."""
        self._digests, places = Digests(len(self._pieces), self._survey.device), count()
        for run in self._runs:
            flat, contents = self._fill(run)
            starts = (piece.window.start for piece in run.pieces)
            self._digests.add_all((next(places), *pair) for pair in zip(contents, starts, strict=True))
            found: Sequence[Changes | None] = [None] * len(contents)
            if run.base is not None:
                if compare:
                    found = find_changes_in(flat, run.base.to(flat.device), run.spans)
                run.base.copy_(flat)
            elif self._base_device is not None:
                run.base = flat.to(self._base_device)
            for piece, data, changes in zip(run.pieces, contents, found, strict=True):
                yield piece, data, data if changes is None else changes

    def digests(self) -> dict[Window, int]:
        """After `pack`: this rank's share of the digest of each window that an engine holds."""
        shares: Counter[Window] = Counter()
        for piece, digest in zip(self._pieces, self._digests.read(), strict=True):
            for window in piece.inside:
                shares[window] += digest
        return shares

    def _fill(self, run: _Run) -> tuple[Tensor, list[Tensor]]:
        flat = torch.zeros(run.nbytes, dtype=torch.uint8, device=self._survey.device)
        contents: list[Tensor] = []
        for portion, pieces in run.work:
            packed = self._packed(portion)
            for piece in pieces:
                contents.append(flat[run.spans[len(contents)]].view(piece.window.shape))
                copy_bytes(contents[-1], piece.take(packed))
        return flat, contents

    def _packed(self, portion: Portion) -> dict[str, Tensor]:
        block, rows = portion.block, portion.rows
        tensors = self._survey.tensors(block)
        if len(rows) < block.shard_shape[0]:
            tensors = [tensor[rows.start : rows.stop] for tensor in tensors]
        if block.format is None:
            return {"weight": tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)}
        return pack(tensors, block.format, self._survey.amax[block.matrices.start : block.matrices.stop])
