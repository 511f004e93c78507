"""Carries one trainer rank's messages to the engines' ranks, each by the way that works for that pair."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.transfer import transports
from megatron_nvfp4.transfer.message import RegionUpdate, encode
from megatron_nvfp4.transfer.regions import Region
from megatron_nvfp4.transfer.transports import Handle, PeerGroup
from megatron_nvfp4.transfer.update_folders import UpdateFolders, clear_abandoned, update_folder

# An engine's place among the engines, and one of its ranks.
type EngineRank = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class ReceiverInfo:
    """What every trainer rank must know of an engine. The lists have an entry for each of its ranks."""

    name: str
    regions: list[list[Region]]
    device_info: list[dict[str, Any]]
    folder: Path | None
    timeout: float


@dataclass
class SendRound:
    """What one rank sends in one round. Messages must live until the engines have fetched them."""

    handles: dict[EngineRank, list[Handle]] = field(default_factory=lambda: defaultdict(list))
    messages: dict[EngineRank, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    sent: Counter[int] = field(default_factory=Counter)
    """The bytes that leave this rank for each engine."""


class MessageSender:
    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self.device = rank, device
        self.device_info = transports.device_info(device)
        self.engines: Mapping[int, ReceiverInfo] = {}
        self.groups: dict[EngineRank, PeerGroup] = {}
        """For each engine's rank that neither a folder nor a shared GPU reaches."""
        self._folders = UpdateFolders()
        self._files = 0

    def prepare(
        self, update: str, pending: Mapping[frozenset[EngineRank], Sequence[RegionUpdate]]
    ) -> SendRound:
        send_round = SendRound()
        for engine_ranks, items in pending.items():
            message, readers = encode(items, self.device), set()
            files: dict[Path, Handle] = {}
            for index, rank in sorted(engine_ranks):
                engine = self.engines[index]
                if engine.folder is not None:
                    if engine.folder not in files:
                        files[engine.folder] = self._write(message, engine, engine.folder, update)
                    handle = files[engine.folder]
                elif share_a_gpu(self.device_info, engine.device_info[rank]):
                    handle = transports.shared_memory_handle(message)
                else:
                    handle = transports.group_handle(message, self._rank)
                send_round.handles[index, rank].append(handle)
                send_round.messages[index, rank] += [message] * (engine.folder is None)
                if engine.folder is None or index not in readers:
                    send_round.sent[index] += len(message)
                readers.add(index)
        return send_round

    def send(self, send_round: SendRound) -> None:
        """In the order of engines and their ranks, as these fetch in the order of senders: so none waits on
        another that waits on it."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        groups = dict(self.groups)
        for (index, rank), messages in sorted(send_round.messages.items(), key=lambda pair: pair[0]):
            for handle, message in zip(send_round.handles[index, rank], messages, strict=False):
                if "sender" in handle:
                    try:
                        groups[index, rank].send(message)
                    except RuntimeError as error:
                        raise RunError(lost_connection(self.engines[index], error)) from error

    def begin(self, update: str) -> None:
        """On one rank, before any rank writes a file of this update."""
        for parent in self._parents():
            clear_abandoned(parent)
            self._folders.hold(update_folder(parent, update))

    def tidy(self, update: str) -> None:
        """Once every engine holds `update`, the files of those before it have no reader."""
        self._folders.keep_only([update_folder(parent, update) for parent in self._parents()])

    def close(self) -> None:
        self.drop()
        self._folders.close()

    def drop(self) -> None:
        groups, self.groups = self.groups, {}
        for group in groups.values():
            group.close()

    def _parents(self) -> set[Path]:
        return {engine.folder for engine in self.engines.values() if engine.folder}

    def _write(self, message: Tensor, engine: ReceiverInfo, folder: Path, update: str) -> Handle:
        folder = update_folder(folder, update)
        folder.mkdir(parents=True, exist_ok=True)
        self._files += 1
        path = folder / f"{self._rank}-{self._files}.update"
        return transports.file_handle(message, path, patience=engine.timeout / 2)


def share_a_gpu(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return "gpu" in ours and ours["gpu"] == theirs.get("gpu")


def lost_connection(engine: ReceiverInfo, error: RuntimeError) -> str:
    cause = str(error).splitlines()[0]
    return f"The connection to {engine.name} failed: {cause}. See its log; if it has died, start it again."
