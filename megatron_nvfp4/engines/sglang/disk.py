"""Weights as a checkpoint on a file system that the server sees too."""

import shutil
import uuid
from pathlib import Path
from typing import Any

from megatron_nvfp4.checkpoints.writer import CheckpointWriter, clear_abandoned, describing_files
from megatron_nvfp4.engines.base import Manifest
from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.sglang.transport import Transport, pause
from megatron_nvfp4.packing.buckets import FilledBucket


class Disk(Transport):
    """Writes a whole checkpoint while the server still serves, and pauses it only to load that."""

    def __init__(self, server: Server, folder: Path) -> None:
        super().__init__(server)
        self._folder = folder
        self._writer: CheckpointWriter | None = None
        self._written: list[Path] = []

    def connect(self, settings: dict[str, Any], manifest: Manifest) -> None:
        super().connect(settings, manifest)
        self._files = describing_files(manifest.plan, manifest.shapes)
        clear_abandoned(self._folder, "weights-*")

    def begin(self) -> None:
        self._written.append(self._folder / f"weights-{uuid.uuid4().hex[:12]}")
        self._writer = CheckpointWriter(self._written[-1])

    def send(self, filled: FilledBucket) -> None:
        assert self._writer is not None
        self._writer.add_shard(filled.tensors("cpu"))

    def end(self) -> None:
        assert self._writer is not None
        self._writer.commit(self._files)
        self.drop()
        pause(self._server)
        self._close_failed_update()
        request = {"model_path": str(self._written[-1]), "load_format": "auto", "flush_cache": False}
        self._server.post("update_weights_from_disk", request)
        # The newest stays: the server goes back to it if a later load fails.
        while len(self._written) > 1:
            shutil.rmtree(self._written.pop(0), ignore_errors=True)

    def drop(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None
