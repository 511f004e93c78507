"""What the three ways into SGLang share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from megatron_nvfp4.engines.http import Refusal, Server
from megatron_nvfp4.transfer.buckets import Entry, FilledBucket
from megatron_nvfp4.transfer.manifest import Manifest

FLAT_BUCKET = {"load_format": "flattened_bucket", "flush_cache": False}


class Transport(ABC):
    def __init__(self, server: Server, pause: Callable[[], None]) -> None:
        self._server, self._pause = server, pause

    def connect(self, settings: dict[str, Any], manifest: Manifest) -> None:
        self._settings, self._manifest = settings, manifest
        self._ranks: int = settings["tp_size"] * settings["pp_size"]
        self._on_gpu = settings["device"] != "cpu"
        self._mxfp8 = any(precision.format == "mxfp8" for precision in manifest.plan.precisions())

    def begin(self) -> None:
        self._pause()
        try:
            self._server.post("begin_weight_update")
        except Refusal as refusal:
            if "already open" not in str(refusal):
                raise
            self._close_failed_update()
            self._server.post("begin_weight_update")

    @abstractmethod
    def send(self, filled: FilledBucket) -> None: ...

    def end(self) -> None:
        self._server.post("end_weight_update")

    @abstractmethod
    def drop(self) -> None:
        """Lets go of connections and files. It must not fail, whatever became of the server."""

    def close(self) -> None:  # noqa: B027 (most hold nothing between updates)
        """After the last update."""

    def _close_failed_update(self) -> None:
        """This leaves mixed weights, but the server is paused and all of them are about to be replaced."""
        with suppress(Refusal):
            self._server.post("end_weight_update")

    def _entries(self, filled: FilledBucket) -> list[Entry]:
        # SGLang renames MXFP8's block scales when it reads files, and only then.
        if not self._mxfp8:
            return filled.bucket.entries
        return [
            entry._replace(name=f"{entry.name}_inv") if entry.name.endswith(".weight_scale") else entry
            for entry in filled.bucket.entries
        ]
