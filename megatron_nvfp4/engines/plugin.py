"""Drives the serving plugin inside an engine. `transfer.receiver` is the other end."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.same_function import require_same_function
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.recipe.layout import CACHE
from megatron_nvfp4.transfer.manifest import Manifest, cache_numerics, forward_numerics, whole_tensors
from megatron_nvfp4.transfer.regions import Region
from megatron_nvfp4.transfer.sender import ReceiverInfo
from megatron_nvfp4.transfer.transports import PROTOCOL_VERSION, Handle

_REMEDY = "Start it on an export of this model under this recipe."


@dataclass(frozen=True)
class ReceiverState:
    restarted: bool
    holds: str | None
    """The update that all its ranks hold, if they hold one."""
    room: int | None
    """The bytes that a rank can keep waiting while it serves, if it knows a limit."""


def not_bitwise(name: str) -> InputError:
    return InputError(
        f"The trainer is in bitwise mode, and {name} is not. Start it with the settings of `megatron-nvfp4 "
        "emit RECIPE --for ENGINE --plugin --bitwise`, or turn bitwise off."
    )


class Plugin:
    def __init__(
        self, server: Server, ask: Callable[[dict[str, Any], float | None], list[Any]], folder: Path | None
    ) -> None:
        """`ask` hands a request to each of the engine's ranks, within a timeout, and returns the answers."""
        self._server, self._ask, self._folder = server, ask, folder
        self._store: dist.Store | None = None
        self._update = ""

    def connect(self, manifest: Manifest, overrides: dict[str, Any]) -> None:
        """`overrides` are what the engine's flags change in its config."""
        ranks, name = self._call("describe"), self._server.name
        self._instances = [rank["instance"] for rank in ranks]
        regions = [[Region.from_json(region) for region in rank["regions"]] for rank in ranks]
        for problem in (problem for rank in ranks for problem in rank["problems"]):
            raise InputError(f"{name} cannot take exact updates: {problem}.")
        if manifest.bitwise and not ranks[0].get("bitwise"):
            raise not_bitwise(name)
        _require_same_numerics(name, forward_numerics(manifest.plan, manifest.shapes), ranks[0]["numerics"])
        _require_same_tensors(name, regions, whole_tensors(manifest.plan, manifest.shapes))
        require_same_function(name, manifest.shapes, ranks[0]["config"], overrides)
        self.info = ReceiverInfo(
            name=name,
            regions=regions,
            device_info=[rank["device_info"] for rank in ranks],
            folder=self._folder,
            timeout=self._server.timeout,
        )

    def require_same_cache(self, manifest: Manifest) -> None:
        """For updates through the engine's own routes, whose checks see only weights."""
        numerics = self._call("describe")[0]["numerics"]
        theirs = {module: way for module, way in numerics.items() if module.startswith(CACHE)}
        _require_same_numerics(self._server.name, cache_numerics(manifest.plan), theirs)

    def bitwise_device(self) -> str | None:
        """The kind of the server's device, if it is in bitwise mode."""
        first = self._call("describe")[0]
        return first["device_kind"] if first["bitwise"] else None

    def open_store(self) -> tuple[str, int]:
        """Where the trainer's ranks and the engine's meet to form a group."""
        listener = self._server.listen()
        host, port = listener.getsockname()[:2]
        timeout = timedelta(seconds=self._server.timeout)
        self._store = dist.TCPStore(
            host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, **group: Any) -> None:
        self._call("join", **group)

    def leave(self, timeout: float) -> None:
        """It must not fail, whatever became of the engine."""
        store, self._store = self._store, None
        if store is not None:
            with suppress(InputError, RunError):
                self._call("leave", timeout)

    def begin(self, update: str) -> ReceiverState:
        self._update = update
        ranks = self._call("begin", update=update)
        held = {rank["holds"] for rank in ranks}
        return ReceiverState(
            restarted=[rank["instance"] for rank in ranks] != self._instances,
            holds=held.pop() if len(held) == 1 else None,
            room=min((rank["room"] for rank in ranks if rank["room"] is not None), default=None),
        )

    def receive(self, handles: list[list[Handle]], write: bool) -> None:
        self._call("receive", update=self._update, handles=handles, write=write)

    def commit(self, base: str | None) -> list[list[int]]:
        """Each rank's digests, in the order of its regions."""
        return [rank["digests"] for rank in self._call("commit", update=self._update, base=base)]

    def digests(self) -> list[tuple[Region, int]]:
        """Of what the ranks hold now."""
        ranks = zip(self.info.regions, self._call("digests"), strict=True)
        return [pair for regions, rank in ranks for pair in zip(regions, rank["digests"], strict=True)]

    def accept(self) -> None:
        self._call("accept", update=self._update)

    def _call(self, action: str, seconds: float | None = None, /, **arguments: Any) -> list[dict[str, Any]]:
        request = {"protocol": PROTOCOL_VERSION, "action": action, "arguments": arguments}
        with self._server.reading(f"the plugin's '{action}'"):
            answers = self._ask(request, seconds)
            if not answers:
                raise ValueError("no rank answered")
            for rank, answer in enumerate(answers):
                if "error" in answer:
                    kind = InputError if answer["bad_input"] else RunError
                    raise kind(f"Rank {rank} of {self._server.name} refused an update: {answer['error']}")
        return answers


def _require_same_numerics(engine: str, ours: dict[str, str], theirs: dict[str, str]) -> None:
    for module in ours | theirs:
        if ours.get(module) != theirs.get(module):
            raise InputError(
                f"{engine} computes {module} with {theirs.get(module, 'BF16')}, and the trainer with "
                f"{ours.get(module, 'BF16')}. {_REMEDY}"
            )


def _require_same_tensors(engine: str, regions: list[list[Region]], wholes: dict[str, Region]) -> None:
    held: dict[str, set[Region]] = defaultdict(set)
    for region in (region for rank in regions for region in rank):
        held[region.name].add(region)
    for name in held.keys() - wholes.keys():
        raise InputError(f"{engine} has a tensor {name}, and the trainer has not. {_REMEDY}")
    for name, whole in wholes.items():
        inside = all(region.dtype == whole.dtype and region.overlap(whole) == region for region in held[name])
        if not (inside and all(any(map(part.overlap, held[name])) for part in whole.cut(held[name]))):
            found = "in another shape or type" if held[name] else "nowhere"
            raise InputError(f"{engine} holds {name} {found}. {_REMEDY}")
