"""One engine rank's end of an update: `begin`, `receive` any number of times, `commit`, `accept`.

Messages wait in memory while the engine serves. From the first byte written until `accept`, which the sender
calls once the digests match, the model refuses to compute.
"""

import logging
import uuid
from collections import defaultdict
from typing import Any, Protocol

import torch

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.transfer.delta import Delta, IndexedDelta
from megatron_nvfp4.transfer.message import RegionUpdate, decode
from megatron_nvfp4.transfer.regions import Region
from megatron_nvfp4.transfer.transports import (
    PROTOCOL_VERSION,
    Handle,
    Meeting,
    PeerGroup,
    device_info,
    device_kind,
    fetch,
)

_ACTIONS = ("describe", "join", "leave", "begin", "receive", "commit", "accept", "digests")
_logger = logging.getLogger(__name__)


class Parameters(Protocol):
    """One engine rank's parameters, as regions of the checkpoint's tensors."""

    config: dict[str, Any]
    """The config.json that the engine started on."""
    device: torch.device
    problems: list[str]
    regions: list[Region]

    def require_known(self, region: Region) -> None: ...

    def write(self, item: RegionUpdate) -> None: ...

    def digests(self) -> list[int]:
        """In the order of `regions`."""


class EngineHooks(Protocol):
    """What differs between engines."""

    rank: int

    def before_writing(self) -> None:
        """Makes the model refuse to compute."""

    def after_writing(self) -> None:
        """Rebuilds whatever the engine derives from its weights."""

    def release(self) -> None:
        """Lets the model compute again."""


class Receiver:
    def __init__(self, parameters: Parameters, numerics: dict[str, str], hooks: EngineHooks) -> None:
        """`numerics` is the `forward_numerics` of what the engine serves."""
        self._parameters, self._numerics, self._hooks = parameters, numerics, hooks
        self._instance = uuid.uuid4().hex
        self._group: PeerGroup | None = None
        self.forget()

    def forget(self) -> None:
        """For when weights change by another way: no difference applies to them any more."""
        self._holds: str | None = None
        self._start(None)

    def handle(self, request: dict[str, Any]) -> dict[str, Any]:
        """Never raises: the engine's other ranks would wait for this one's answer for ever."""
        try:
            if request["protocol"] != PROTOCOL_VERSION or request["action"] not in _ACTIONS:
                raise InputError(
                    "Trainer and engine have other releases of megatron_nvfp4. Install the same."
                )
            with torch.inference_mode():
                return getattr(self, request["action"])(**request["arguments"]) or {}
        except Exception as error:
            _logger.exception("A request of the weight sync failed.")
            return {"error": str(error) or repr(error), "bad_input": isinstance(error, InputError)}

    def describe(self) -> dict[str, Any]:
        return {
            "instance": self._instance,
            "bitwise": getattr(self._hooks, "bitwise", False),
            "device_kind": device_kind(self._parameters.device),
            "config": self._parameters.config,
            "problems": self._parameters.problems,
            "numerics": self._numerics,
            "regions": self._parameters.regions,
            "device_info": device_info(self._parameters.device),
        }

    def join(self, **arguments: Any) -> None:
        self.leave()
        meeting, rank = Meeting(**arguments), self._hooks.rank
        if meeting.senders[rank]:
            self._group = PeerGroup(meeting, rank, None, self._parameters.device)

    def leave(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()
        self._start(None)

    def begin(self, update: str) -> dict[str, Any]:
        self._start(update)
        device = self._parameters.device
        room = None
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            # Waiting changes take three times their messages' size, and the engine still serves meanwhile.
            room = (torch.cuda.mem_get_info(device)[0] + cached) // 6
        return {"instance": self._instance, "holds": self._holds, "room": room}

    def receive(self, update: str, handles: list[list[Handle]], write: bool) -> None:
        """`handles` has a list for each rank. With `write` the engine is paused, and nothing waits."""
        self._require(update)
        failure = None
        for handle in handles[self._hooks.rank]:
            message = fetch(handle, self._parameters.device, self._group)
            try:
                for item in decode(message):
                    self._parameters.require_known(item.region)
                    if isinstance(item.content, Delta):
                        item = RegionUpdate(item.region, IndexedDelta.of(item.content, item.region.nbytes))
                    self._waiting.append(item)
                if write and not failure:
                    self._write()
            except RunError as error:
                failure = failure or error  # the rest are still fetched, or their senders would wait
        if failure:
            self._start(None)
            raise failure

    def commit(self, update: str, base: str | None) -> dict[str, Any]:
        """Without a `base` to differ from, every byte must have come."""
        self._require(update)
        if base is not None and base != self._base:
            raise RunError("These changes are to other weights than the engine holds.")
        self._write()
        for held in self._parameters.regions if base is None else ():
            shared = filter(None, map(held.overlap, self._whole[held.name]))
            if sum(region.nbytes for region in shared) < held.nbytes:
                raise RunError(f"The update lacks {held.name}, or a part of it.")
        self._hooks.after_writing()
        self._committed = True
        return self.digests()

    def accept(self, update: str) -> None:
        if update == self._holds:
            return
        self._require(update)
        if not self._committed:
            raise RunError("The update is incomplete.")
        self._start(None)
        self._holds = update
        self._hooks.release()

    def digests(self) -> dict[str, Any]:
        """Of each region that `describe` lists, in that order."""
        return {"digests": self._parameters.digests()}

    def _start(self, update: str | None) -> None:
        self._update, self._base = update, self._holds
        self._waiting: list[RegionUpdate] = []
        self._whole: dict[str, set[Region]] = defaultdict(set)
        self._writing = self._committed = False

    def _require(self, update: str) -> None:
        if update != self._update:
            raise RunError("The engine restarted during this update, or another update took its place.")

    def _write(self) -> None:
        self._holds, self._committed = None, False
        if not self._writing:
            self._hooks.before_writing()
            self._writing = True
        waiting, self._waiting = self._waiting, []
        for item in waiting:
            self._parameters.write(item)
            if isinstance(item.content, torch.Tensor):
                self._whole[item.region.name].add(item.region)
