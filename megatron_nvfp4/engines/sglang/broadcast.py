"""Weights by broadcast: every rank of the server receives every bucket."""

import uuid
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_nvfp4.engines.http import CLEANUP_SECONDS, Server, in_background
from megatron_nvfp4.engines.remote import warn_if_nccl_differs
from megatron_nvfp4.engines.sglang.transport import FLAT_BUCKET, Transport
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.transfer.buckets import FilledBucket
from megatron_nvfp4.transfer.manifest import Manifest


class Broadcast(Transport):
    """Over a process group of the sender and the server's ranks: NCCL, or gloo for a server on a CPU."""

    def __init__(self, server: Server, pause: Callable[[], None]) -> None:
        super().__init__(server, pause)
        self._name = ""
        self._group: Any = None

    def connect(self, settings: dict[str, Any], manifest: Manifest) -> None:
        super().connect(settings, manifest)
        if self._on_gpu and manifest.device.type != "cuda":
            raise InputError(f"A broadcast to {self._server.name} needs a GPU here. Use the disk transport.")
        if settings["pp_size"] > 1:
            raise InputError(
                f"{self._server.name} has pipeline stages, which take no broadcast. Use another transport."
            )
        if self._on_gpu:
            warn_if_nccl_differs(self._server.name, manifest.device)

    def send(self, filled: FilledBucket) -> None:
        if self._group is None:
            self._form_group()
        entries, group = self._entries(filled), self._group
        data = filled.data if self._on_gpu else filled.data.cpu()
        stream = torch.cuda.current_stream() if self._on_gpu else None
        request = {
            "names": [entry.name for entry in entries],
            "dtypes": [str(entry.dtype).removeprefix("torch.") for entry in entries],
            "shapes": [entry.shape for entry in entries],
            "group_name": self._name,
            **FLAT_BUCKET,
        }

        def broadcast() -> None:
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            group.broadcast([data]).wait()

        self._server.together(
            "The broadcast to",
            lambda: self._server.post("update_weights_from_distributed", request),
            broadcast,
        )

    def drop(self) -> None:
        if self._group is not None and self._on_gpu:
            self._group.abort()  # or NCCL's watchdog would end this process
        if self._name:
            with suppress(InputError, RunError):
                self._server.post("destroy_weights_update_group", {"group_name": self._name}, CLEANUP_SECONDS)
        self._name, self._group = "", None

    def _form_group(self) -> None:
        self._name = f"megatron-nvfp4-{uuid.uuid4().hex[:12]}"
        listener = self._server.listen()
        host, port = listener.getsockname()[:2]
        name, size, descriptor = self._name, 1 + self._ranks, listener.detach()
        request = {
            "master_address": host,
            "master_port": port,
            "rank_offset": 1,
            "world_size": size,
            "group_name": name,
            "backend": "nccl" if self._on_gpu else "gloo",
        }
        timeout = timedelta(seconds=self._server.timeout)

        def join() -> Any:
            store: dist.Store = dist.TCPStore(host, port, size, True, timeout, master_listen_fd=descriptor)
            for prefix in (name, f"{name}/", "cuda/" if self._on_gpu else "cpu/"):
                store = dist.PrefixStore(prefix, store)
            if not self._on_gpu:
                return dist.ProcessGroupGloo(store, 0, size, timeout)
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = 2 * timeout  # so that we abort the group before its watchdog does
            return dist.ProcessGroupNCCL(store, 0, size, options)

        # With NCCL the server may answer only during the first broadcast, so only a refusal is waited for.
        asked = in_background(lambda: self._server.post("init_weights_update_group", request))
        joined = in_background(join)

        def joined_unless_refused() -> Any:
            wait([asked, joined], return_when="FIRST_COMPLETED")
            if asked.done():
                asked.result()
            return joined.result()

        [self._group] = self._server.together("Forming a process group with", joined_unless_refused)
