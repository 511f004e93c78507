"""One engine rank's end of an update: `begin`, `receive` any number of times, `commit`, `accept`.

Parcels wait in memory while the engine serves. From the first byte written until `accept`, which the sender
calls once the digests match, the model refuses to compute.
"""

import logging
import uuid
from collections import defaultdict
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.packing.carriers import PROTOCOL_VERSION, PeerGroup, Ticket, fetch, whereabouts
from megatron_nvfp4.packing.contents import forward_numerics
from megatron_nvfp4.packing.delta import Changes, Located
from megatron_nvfp4.packing.parcel import Item, unwrap
from megatron_nvfp4.packing.windows import Window
from megatron_nvfp4.serving.holdings import Holdings
from megatron_nvfp4.serving.served_model import ServedModel

_ACTIONS = ("describe", "join", "leave", "begin", "receive", "commit", "accept", "digests")
_logger = logging.getLogger(__name__)


class Host(Protocol):
    """What differs between engines."""

    rank: int

    def before_writing(self) -> None:
        """Makes the model refuse to compute."""

    def after_writing(self) -> None:
        """Rebuilds whatever the engine derives from its weights."""

    def release(self) -> None:
        """Lets the model compute again."""


class Receiver:
    def __init__(self, holdings: Holdings, served: ServedModel, host: Host) -> None:
        self._holdings, self._served, self._host = holdings, served, host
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
            "bitwise": getattr(self._host, "bitwise", False),
            "problems": self._holdings.problems,
            "numerics": forward_numerics(self._served.plan, self._served.shapes),
            "windows": [held.window for held in self._holdings.all],
            "whereabouts": whereabouts(self._holdings.device),
        }

    def join(self, host: str, port: int, senders: int, size: int, on_gpu: bool, timeout: float) -> None:
        self.leave()
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
        self._group = PeerGroup(store, senders + self._host.rank, size, on_gpu, timeout)

    def leave(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()
        self._start(None)

    def begin(self, update: str) -> dict[str, Any]:
        self._start(update)
        device = self._holdings.device
        room = None
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            # Waiting changes take three times their parcels' size, and the engine still serves meanwhile.
            room = (torch.cuda.mem_get_info(device)[0] + cached) // 6
        return {"instance": self._instance, "holds": self._holds, "room": room}

    def receive(self, update: str, tickets: list[list[Ticket]], write: bool) -> None:
        """`tickets` has a list for each rank. With `write` the engine is paused, and nothing waits."""
        self._require(update)
        failure = None
        for ticket in tickets[self._host.rank]:
            parcel = fetch(ticket, self._holdings.device, self._group)
            try:
                for item in unwrap(parcel):
                    self._holdings.require_known(item.window)
                    if isinstance(item.content, Changes):
                        item = Item(item.window, Located.of(item.content, item.window.nbytes))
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
        for held in self._holdings.all if base is None else ():
            shared = filter(None, map(held.window.overlap, self._whole[held.window.name]))
            if sum(window.nbytes for window in shared) < held.window.nbytes:
                raise RunError(f"The update lacks {held.window.name}, or a part of it.")
        self._host.after_writing()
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
        self._host.release()

    def digests(self) -> dict[str, Any]:
        """Of each window that `describe` lists, in that order."""
        return {"digests": self._holdings.digests(self._holdings.all)}

    def _start(self, update: str | None) -> None:
        self._update, self._base = update, self._holds
        self._waiting: list[Item] = []
        self._whole: dict[str, set[Window]] = defaultdict(set)
        self._writing = self._committed = False

    def _require(self, update: str) -> None:
        if update != self._update:
            raise RunError("The engine restarted during this update, or another update took its place.")

    def _write(self) -> None:
        self._holds, self._committed = None, False
        if not self._writing:
            self._host.before_writing()
            self._writing = True
        waiting, self._waiting = self._waiting, []
        for item in waiting:
            self._holdings.write(item)
            if isinstance(item.content, torch.Tensor):
                self._whole[item.window.name].add(item.window)
