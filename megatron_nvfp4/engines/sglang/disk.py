"""Weights as a checkpoint on a file system that the server sees too."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_nvfp4.checkpoints.writer import CheckpointWriter, describing_files
from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.sglang.transport import Transport
from megatron_nvfp4.transfer.buckets import FilledBucket
from megatron_nvfp4.transfer.manifest import Manifest
from megatron_nvfp4.transfer.update_folders import (
    UpdateFolders,
    clear_abandoned,
    new_update_id,
    update_folder,
)


class Disk(Transport):
    """Writes a whole checkpoint while the server still serves, and pauses it only to load that."""

    def __init__(self, server: Server, pause: Callable[[], None], folder: Path) -> None:
        super().__init__(server, pause)
        self._folder = folder
        self._writer: CheckpointWriter | None = None
        self._written = UpdateFolders()

    def connect(self, settings: dict[str, Any], manifest: Manifest) -> None:
        super().connect(settings, manifest)
        self._files = describing_files(manifest.plan, manifest.shapes)
        clear_abandoned(self._folder)

    def begin(self) -> None:
        self._newest = update_folder(self._folder, new_update_id())
        self._writer = CheckpointWriter(self._newest)

    def send(self, filled: FilledBucket) -> None:
        assert self._writer is not None
        self._writer.add_shard(filled.tensors("cpu"))

    def end(self) -> None:
        assert self._writer is not None
        self._writer.commit(self._files)
        self.drop()
        self._written.hold(self._newest)
        self._pause()
        self._close_failed_update()
        request = {"model_path": str(self._newest), "load_format": "auto", "flush_cache": False}
        self._server.post("update_weights_from_disk", request)
        # The newest stays: the server goes back to it if a later load fails.
        self._written.keep_only([self._newest])

    def drop(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None

    def close(self) -> None:
        self._written.close()
