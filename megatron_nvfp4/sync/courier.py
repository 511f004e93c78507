"""Carries one trainer rank's parcels to the engines' ranks, each by the way that works for that pair."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_nvfp4.engines.http import in_background
from megatron_nvfp4.engines.plugin import Reception
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.packing import carriers
from megatron_nvfp4.packing.carriers import PeerGroup, Ticket
from megatron_nvfp4.packing.parcel import Item, wrap
from megatron_nvfp4.sync.collectives import ROOT, Ranks
from megatron_nvfp4.sync.lanes import Lanes
from megatron_nvfp4.sync.pieces import Recipient


@dataclass
class Consignment:
    """What one rank sends in one round. Parcels must live until the engines have fetched them."""

    tickets: dict[Recipient, list[Ticket]] = field(default_factory=lambda: defaultdict(list))
    parcels: dict[Recipient, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    sent: Counter[int] = field(default_factory=Counter)
    """The bytes that leave this rank for each engine."""


class Courier:
    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self._engines: Mapping[int, Reception] = {}
        self._groups: dict[int, PeerGroup] = {}
        self._folders: list[Path] = []
        self._files = 0

    def connect(self, engines: Mapping[int, Reception], lanes: Lanes) -> None:
        self.drop()
        self._engines, self._here = engines, carriers.whereabouts(self._device)
        senders = self._ranks.gather(self._here)
        for index, engine in engines.items():
            pairs = [(ours, theirs) for ours in senders for theirs in engine.whereabouts]
            apart = [pair for pair in pairs if not _share_a_gpu(*pair)]
            if engine.folder is None and apart:
                on_gpu = all(ours and theirs for ours, theirs in pairs)
                for ours, theirs in apart if on_gpu else ():
                    _require_same_nccl(ours, theirs, engine.name)
                self._join(index, lanes, on_gpu)

    def consign(self, update: str, outbox: Mapping[frozenset[Recipient], Sequence[Item]]) -> Consignment:
        consignment = Consignment()
        for recipients, items in outbox.items():
            parcel, readers = wrap(items, self._device), set()
            files: dict[Path, Ticket] = {}
            for index, rank in sorted(recipients):
                engine = self._engines[index]
                if engine.folder is not None:
                    if engine.folder not in files:
                        files[engine.folder] = self._write(parcel, engine, engine.folder, update)
                    ticket = files[engine.folder]
                elif _share_a_gpu(self._here, engine.whereabouts[rank]):
                    ticket = carriers.shared_memory_ticket(parcel)
                else:
                    ticket = carriers.group_ticket(parcel, self._ranks.rank)
                consignment.tickets[index, rank].append(ticket)
                consignment.parcels[index, rank] += [parcel] * (engine.folder is None)
                if engine.folder is None or index not in readers:
                    consignment.sent[index] += len(parcel)
                readers.add(index)
        return consignment

    def send(self, consignment: Consignment) -> None:
        """In the order of engines and their ranks, as these fetch in the order of senders: so none waits on
        another that waits on it."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        groups = dict(self._groups)
        for (index, rank), parcels in sorted(consignment.parcels.items(), key=lambda pair: pair[0]):
            for ticket, parcel in zip(consignment.tickets[index, rank], parcels, strict=False):
                if "sender" in ticket:
                    try:
                        groups[index].send(parcel, self._ranks.size + rank)
                    except RuntimeError as error:
                        raise RunError(_lost(self._engines[index], error)) from error

    def tidy(self, update: str) -> None:
        """Once every engine holds `update`, the files of those before it have no reader."""
        for folder in self._folders:
            if not folder.name.endswith(update) and self._ranks.rank == ROOT:
                shutil.rmtree(folder, ignore_errors=True)
        self._folders = [
            _update_folder(engine.folder, update) for engine in self._engines.values() if engine.folder
        ]

    def drop(self) -> None:
        groups, self._groups = self._groups, {}
        for group in groups.values():
            group.close()

    def _join(self, index: int, lanes: Lanes, on_gpu: bool) -> None:
        engine = self._engines[index]
        host, port = lanes.on_plugins(methodcaller("open_store"), [index])[index]
        size = self._ranks.size + len(engine.windows)

        def join() -> PeerGroup:
            try:
                store = dist.TCPStore(host, port, timeout=timedelta(seconds=engine.timeout))
                return PeerGroup(store, self._ranks.rank, size, on_gpu, engine.timeout)
            except RuntimeError as error:
                raise RunError(
                    f"{_lost(engine, error)} Every rank of the trainer and the engine must reach {host}."
                ) from error

        group = {"host": host, "port": port, "senders": self._ranks.size, "size": size, "on_gpu": on_gpu}
        asked = lanes.start_on_plugins({index: methodcaller("join", **group, timeout=engine.timeout)})
        joined = in_background(join)
        self._ranks.settle([*asked.values(), joined])
        self._groups[index] = joined.result()

    def _write(self, parcel: Tensor, engine: Reception, folder: Path, update: str) -> Ticket:
        folder = _update_folder(folder, update)
        if folder not in self._folders:
            self._folders.append(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._files += 1
        path = folder / f"{self._ranks.rank}-{self._files}.parcel"
        return carriers.file_ticket(parcel, path, patience=engine.timeout / 2)


def _update_folder(folder: Path, update: str) -> Path:
    return folder / f"weights-{update}"


def _share_a_gpu(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return "gpu" in ours and ours["gpu"] == theirs.get("gpu")


def _lost(engine: Reception, error: RuntimeError) -> str:
    cause = str(error).splitlines()[0]
    return f"The connection to {engine.name} failed: {cause}. See its log; if it has died, start it again."


def _require_same_nccl(ours: dict[str, Any], theirs: dict[str, Any], engine: str) -> None:
    if ours["nccl"] != theirs["nccl"]:
        raise InputError(
            f"{engine} has NCCL {theirs['nccl']} and the trainer {ours['nccl']}, which refuse each other. "
            f"Install nvidia-nccl-cu13=={theirs['nccl']} for the trainer, or use the disk transport."
        )
    if ours["cumem"] != theirs["cumem"]:
        raise InputError(
            f"{engine} runs with NCCL_CUMEM_ENABLE={theirs['cumem']} and the trainer with {ours['cumem']}, "
            "so a transfer would hang. Set that variable to 0 on both sides before they start."
        )
