"""Packs one rank's tasks, digests them, and finds how they differ from the update before."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

from megatron_nvfp4.packing.pack import pack
from megatron_nvfp4.sync.amax_table import AmaxTable
from megatron_nvfp4.sync.destinations import Destinations, RoutedRegion
from megatron_nvfp4.sync.pack_tasks import PackTask
from megatron_nvfp4.transfer.delta import Delta, find_changes_in
from megatron_nvfp4.transfer.digest import Digests
from megatron_nvfp4.transfer.regions import Region, copy_bytes

_ALIGNMENT = 16


@dataclass
class _Run:
    """Tasks whose regions lie in one flat buffer, so that a few launches compare and digest them all."""

    work: list[tuple[PackTask, list[RoutedRegion]]] = field(default_factory=list)
    routed_regions: list[RoutedRegion] = field(default_factory=list)
    spans: list[slice] = field(default_factory=list)
    nbytes: int = 0
    base: Tensor | None = None
    on_host: Tensor | None = None
    """Where a released base goes. It is kept, since a copy into fresh pages is several times slower."""

    def add(self, task: PackTask, routed_regions: list[RoutedRegion]) -> None:
        self.work.append((task, routed_regions))
        self.routed_regions += routed_regions
        for routed in routed_regions:
            self.spans.append(slice(self.nbytes, self.nbytes + routed.region.nbytes))
            self.nbytes += routed.region.nbytes + -routed.region.nbytes % _ALIGNMENT

    @property
    def regions(self) -> tuple[Region, ...]:
        return tuple(routed.region for routed in self.routed_regions)


class DeltaEncoder:
    def __init__(self, amax_table: AmaxTable, base_device: torch.device | None, run_bytes: int) -> None:
        """The base copy, from which differences are found, is kept on `base_device`, or not at all."""
        self._amax_table, self._base_device, self._run_bytes = amax_table, base_device, run_bytes
        self._runs: list[_Run] = []

    def assign(self, tasks: Sequence[PackTask], destinations: Destinations) -> None:
        bases = {run.regions: run.base for run in self._runs}
        self._runs = []
        for task in tasks:
            if routed_regions := list(destinations.routed_regions(task, self._amax_table.device)):
                if not self._runs or self._runs[-1].nbytes + task.nbytes > self._run_bytes:
                    self._runs.append(_Run())
                self._runs[-1].add(task, routed_regions)
        for run in self._runs:
            run.base = bases.get(run.regions)
        self._routed_regions = [routed for run in self._runs for routed in run.routed_regions]

    def pack(self, compare: bool) -> Iterator[tuple[RoutedRegion, Tensor, Tensor | Delta]]:
        """Each region, its bytes, and the smaller of those and its changes. The bytes become the new base."""
        self._digests, places = Digests(len(self._routed_regions), self._amax_table.device), count()
        for run in self._runs:
            flat, contents = self._fill(run)
            starts = (routed.region.start for routed in run.routed_regions)
            self._digests.add_all((next(places), *pair) for pair in zip(contents, starts, strict=True))
            found: Sequence[Delta | None] = [None] * len(contents)
            if run.base is not None and compare:
                found = find_changes_in(flat, run.base.to(flat.device), run.spans)
            if run.base is not None and run.base.device == self._base_device:
                run.base.copy_(flat)
            elif self._base_device is not None:
                run.base = flat.to(self._base_device)
            for routed, data, changes in zip(run.routed_regions, contents, found, strict=True):
                yield routed, data, data if changes is None else changes

    def release(self) -> None:
        """Moves the base to host memory, from where the next `pack` takes it back."""
        for run in self._runs:
            if run.base is not None and not run.base.is_cpu:
                run.base = run.on_host = (
                    run.base.cpu() if run.on_host is None else run.on_host.copy_(run.base)
                )

    def digests(self) -> dict[Region, int]:
        """After `pack`: this rank's share of the digest of each region that an engine holds."""
        shares: Counter[Region] = Counter()
        for routed, digest in zip(self._routed_regions, self._digests.read(), strict=True):
            for region in routed.inside:
                shares[region] += digest
        return shares

    def _fill(self, run: _Run) -> tuple[Tensor, list[Tensor]]:
        flat = torch.zeros(run.nbytes, dtype=torch.uint8, device=self._amax_table.device)
        contents: list[Tensor] = []
        for task, routed_regions in run.work:
            packed = self._packed(task)
            for routed in routed_regions:
                contents.append(flat[run.spans[len(contents)]].view(routed.region.shape))
                copy_bytes(contents[-1], routed.take(packed))
        return flat, contents

    def _packed(self, task: PackTask) -> dict[str, Tensor]:
        block, rows = task.block, task.rows
        tensors = self._amax_table.tensors(block)
        if len(rows) < block.shard_shape[0]:
            tensors = [tensor[rows.start : rows.stop] for tensor in tensors]
        if block.format is None:
            return {"weight": tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)}
        return pack(tensors, block.format, self._amax_table.amax[block.matrices.start : block.matrices.stop])
