"""The ways by which a message gets from a trainer's rank to an engine's. Both sides use this file.

The sender makes a handle, which travels as JSON in a request to the engine. The engine fetches by it.
"""

import ctypes
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_nvfp4.errors import RunError

type Handle = dict[str, Any]
# Of the requests that the sync makes of the serving plugin.
PROTOCOL_VERSION = 2
_SECONDS_BETWEEN_LOOKS = 0.05
# Each has buffers of its own, and NCCL sends to a peer on another node through no more than two.
_NCCL_CHANNELS = 2


@dataclass(frozen=True)
class Meeting:
    """Where a trainer and an engine form their groups."""

    host: str
    port: int
    senders: list[list[int]]
    """For each rank of the engine, the trainer's ranks that are not on its GPU."""
    on_gpu: bool
    timeout: float


class PeerGroup:
    """One rank of an engine, and the trainer's ranks that send to it: NCCL between GPUs, or else gloo.

    So an engine's rank has one communicator, however many ranks the trainer has. A trainer's rank on the same
    GPU is no member, which NCCL would refuse.
    """

    def __init__(self, meeting: Meeting, engine_rank: int, sender: int | None, device: torch.device) -> None:
        """Waits for all members. `sender` is this process's rank in the trainer, or None in the engine."""
        self._timeout, self._on_gpu = timedelta(seconds=meeting.timeout), meeting.on_gpu
        self._members = [None, *meeting.senders[engine_rank]]
        store = dist.TCPStore(meeting.host, meeting.port, timeout=self._timeout)
        place = dist.PrefixStore(str(engine_rank), store), self._members.index(sender), len(self._members)
        self._group: Any
        if self._on_gpu:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = 2 * self._timeout  # so that we abort the group before its watchdog does
            options.config.max_ctas = _NCCL_CHANNELS
            # It warns that sends on one communicator take turns, which they do here in any case.
            os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
            self._group = dist.ProcessGroupNCCL(*place, options)
            self._group.eager_connect_single_device(device)  # or PyTorch makes a communicator for each pair
        else:
            self._group = dist.ProcessGroupGloo(*place, self._timeout)

    def send(self, message: Tensor) -> None:
        self._group.send([message if self._on_gpu else message.cpu()], 0, 0).wait(self._timeout)

    def receive(self, size: int, sender: int, device: torch.device) -> Tensor:
        message = torch.empty(size, dtype=torch.uint8, device=device if self._on_gpu else "cpu")
        self._group.recv([message], self._members.index(sender), 0).wait(self._timeout)
        return message.to(device)

    def close(self) -> None:
        if self._on_gpu:
            self._group.abort()
        self._group = None


def shared_memory_handle(message: Tensor) -> Handle:
    """For one reader on the same GPU, through CUDA IPC. The message must be a whole allocation."""
    _, *ipc = message.untyped_storage()._share_cuda_()
    shared = [part.hex() if isinstance(part, bytes) else part for part in ipc]
    return {"shared": shared, "size": len(message)}


def file_handle(message: Tensor, path: Path, patience: float) -> Handle:
    """The reader waits up to `patience` seconds for the file, since its folder may be a distant mirror."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(message.cpu().numpy().data)
        file.flush()
        os.fsync(file.fileno())  # or another machine may read less than was written
    partial.rename(path)
    return {"file": str(path), "size": len(message), "patience": patience}


def group_handle(message: Tensor, sender: int) -> Handle:
    return {"sender": sender, "size": len(message)}


def fetch(handle: Handle, device: torch.device, group: PeerGroup | None) -> Tensor:
    """A copy that the sender can no longer change."""
    if "sender" in handle:
        assert group is not None
        return group.receive(handle["size"], handle["sender"], device)
    if "shared" in handle:
        ipc = [bytes.fromhex(part) if isinstance(part, str) else part for part in handle["shared"]]
        storage = torch.UntypedStorage._new_shared_cuda(device.index, *ipc)
        message = torch.empty(0, dtype=torch.uint8, device=device).set_(storage).clone()
        torch.cuda.current_stream(device).synchronize()
        return message
    path, deadline = Path(handle["file"]), time.monotonic() + handle["patience"]
    while not (path.is_file() and path.stat().st_size >= handle["size"]):
        if time.monotonic() > deadline:
            raise RunError(f"{path} did not reach the engine. It must see that folder under the same path.")
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return torch.from_numpy(np.fromfile(path, np.uint8)).to(device)


def device_kind(device: torch.device) -> str:
    """Devices of different kinds round differently."""
    if device.type != "cuda":
        return "a CPU"
    return "a GPU of compute capability {}.{}".format(*torch.cuda.get_device_capability(device))


def device_info(device: torch.device) -> dict[str, Any]:
    """What decides how two processes can exchange messages. Without a GPU, nothing does."""
    if device.type != "cuda":
        return {}
    # torch reports the version that it was built with, which need not be the one that it loaded.
    version = ctypes.c_int()
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so")).ncclGetVersion(
        ctypes.byref(version)
    )
    return {
        # As for NCCL, processes that name different hosts do not share a GPU.
        "gpu": f"{torch.cuda.get_device_properties(device).uuid}{os.environ.get('NCCL_HOSTID', '')}",
        "nccl": f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}",
        "cumem": os.environ.get("NCCL_CUMEM_ENABLE", "1"),
    }
