"""Weights as tensors, for a server that shares the sender's GPU."""

import base64
import pickle
from socket import getaddrinfo
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.sglang.transport import FLAT_BUCKET, Transport
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.transfer.buckets import Entry, FilledBucket
from megatron_nvfp4.transfer.manifest import Manifest

_DEVICE_ARGUMENT = 6  # of torch's rebuild_cuda_tensor


def shares_our_gpu(server: Server, settings: dict[str, Any]) -> bool:
    """SGLang does not name its GPUs. One on this machine shares ours if there are too few for both."""
    if settings["device"] == "cpu" or not torch.cuda.is_available():
        return False
    with server.listen() as listener:
        here = listener.getsockname()[0] in {info[4][0] for info in getaddrinfo(server.address.host, None)}
    return here and settings["tp_size"] * settings["pp_size"] >= torch.cuda._raw_device_count_nvml()


class Tensors(Transport):
    """Each of the server's ranks is told of its own experts only.

    A server on a GPU reads our buffer through CUDA IPC. One on a CPU gets the bytes in the request.
    """

    def connect(self, settings: dict[str, Any], manifest: Manifest) -> None:
        super().connect(settings, manifest)
        if self._on_gpu and manifest.device.type != "cuda":
            raise InputError(
                f"Handing tensors to {self._server.name} needs a GPU here. Use the disk transport."
            )

    def send(self, filled: FilledBucket) -> None:
        entries = self._entries(filled)
        payloads = [self._payload(filled.data, self._wanted(entries, rank)) for rank in range(self._ranks)]
        self._server.post("update_weights_from_tensor", {"serialized_named_tensors": payloads, **FLAT_BUCKET})

    def drop(self) -> None:
        """Nothing outlives a request."""

    def _wanted(self, entries: list[Entry], rank: int) -> list[Entry]:
        settings, experts = self._settings, self._manifest.shapes.experts
        moved = settings.get("enable_eplb") or settings.get("ep_num_redundant_experts")
        if (
            moved
            or settings.get("init_expert_location", "trivial") != "trivial"
            or settings.get("moe_dp_size", 1) > 1
        ):
            return entries
        share = experts // settings["ep_size"]
        first = rank % settings["tp_size"] * settings["ep_size"] // settings["tp_size"] * share
        own = {None, *range(first, first + share)}
        # Every rank keeps the input scales of all experts.
        return [entry for entry in entries if entry.expert in own or entry.name.endswith(".input_scale")]

    def _payload(self, data: Tensor, entries: list[Entry]) -> str:
        flat: object = _SharedGpuMemory(data)
        if not self._on_gpu:
            flat, entries = _compacted(data.cpu(), entries)
        metadata = [
            SimpleNamespace(
                name=name, dtype=dtype, shape=shape, start_idx=start, end_idx=stop, numel=stop - start
            )
            for name, dtype, shape, start, stop, _ in entries
        ]
        return base64.b64encode(_pickled({"flattened_tensor": flat, "metadata": metadata})).decode()


class _SharedGpuMemory:
    """Pickles as a handle that names its GPU by UUID, since the server may number them otherwise."""

    def __init__(self, data: Tensor) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, tuple]:
        rebuild, arguments = reduce_tensor(self._data)
        device = str(torch.cuda.get_device_properties(self._data.device).uuid)
        return rebuild, (*arguments[:_DEVICE_ARGUMENT], device, *arguments[_DEVICE_ARGUMENT + 1 :])


def _pickled(content: object) -> bytes:
    """Megatron puts its own function in place of torch's storage loader, and that name crashes SGLang."""
    loader = torch.storage._load_from_bytes
    ours, torchs = f"c{loader.__module__}\n{loader.__name__}\n", "ctorch.storage\n_load_from_bytes\n"
    # In this protocol a name is plain text, and no length covers it.
    return pickle.dumps(content, protocol=3).replace(ours.encode(), torchs.encode(), 1)


def _compacted(data: Tensor, entries: list[Entry]) -> tuple[Tensor, list[Entry]]:
    moved, start = [], 0
    for entry in sorted(entries, key=lambda entry: -entry.dtype.itemsize):
        moved.append(
            (
                data[entry.start : entry.stop],
                entry._replace(start=start, stop=start + entry.stop - entry.start),
            )
        )
        start = moved[-1][1].stop
    return torch.cat([data[:0], *(piece for piece, _ in moved)]), [entry for _, entry in moved]
