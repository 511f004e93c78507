"""The ways by which a parcel gets from a trainer's rank to an engine's. Both sides use this file.

The sender makes a ticket, which travels as JSON in a request to the engine. The engine fetches by it.
"""

import ctypes
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_nvfp4.errors import RunError

type Ticket = dict[str, Any]
# Of the requests that the sync makes of the serving plugin.
PROTOCOL_VERSION = 1
_SECONDS_BETWEEN_LOOKS = 0.05


class PeerGroup:
    """A trainer's ranks and then an engine's: NCCL between GPUs, or else gloo.

    NCCL connects each pair when it first sends, so ranks that share a GPU can both be members.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, on_gpu: bool, timeout: float) -> None:
        self._timeout, self._on_gpu = timedelta(seconds=timeout), on_gpu
        self._group: Any
        if on_gpu:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = 2 * self._timeout  # so that we abort the group before its watchdog does
            self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, self._timeout)

    def send(self, parcel: Tensor, rank: int) -> None:
        self._group.send([parcel if self._on_gpu else parcel.cpu()], rank, 0).wait(self._timeout)

    def receive(self, size: int, rank: int, device: torch.device) -> Tensor:
        parcel = torch.empty(size, dtype=torch.uint8, device=device if self._on_gpu else "cpu")
        self._group.recv([parcel], rank, 0).wait(self._timeout)
        return parcel.to(device)

    def close(self) -> None:
        if self._on_gpu:
            self._group.abort()
        self._group = None


def shared_memory_ticket(parcel: Tensor) -> Ticket:
    """For one reader on the same GPU, through CUDA IPC. The parcel must be a whole allocation."""
    _, *handles = parcel.untyped_storage()._share_cuda_()
    shared = [part.hex() if isinstance(part, bytes) else part for part in handles]
    return {"shared": shared, "size": len(parcel)}


def file_ticket(parcel: Tensor, path: Path, patience: float) -> Ticket:
    """The reader waits up to `patience` seconds for the file, since its folder may be a distant mirror."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(parcel.cpu().numpy().data)
        file.flush()
        os.fsync(file.fileno())  # or another machine may read less than was written
    partial.rename(path)
    return {"file": str(path), "size": len(parcel), "patience": patience}


def group_ticket(parcel: Tensor, sender: int) -> Ticket:
    return {"sender": sender, "size": len(parcel)}


def fetch(ticket: Ticket, device: torch.device, group: PeerGroup | None) -> Tensor:
    """A copy that the sender can no longer change."""
    if "sender" in ticket:
        assert group is not None
        return group.receive(ticket["size"], ticket["sender"], device)
    if "shared" in ticket:
        handles = [bytes.fromhex(part) if isinstance(part, str) else part for part in ticket["shared"]]
        storage = torch.UntypedStorage._new_shared_cuda(device.index, *handles)
        parcel = torch.empty(0, dtype=torch.uint8, device=device).set_(storage).clone()
        torch.cuda.current_stream(device).synchronize()
        return parcel
    path, deadline = Path(ticket["file"]), time.monotonic() + ticket["patience"]
    while not (path.is_file() and path.stat().st_size >= ticket["size"]):
        if time.monotonic() > deadline:
            raise RunError(f"{path} did not reach the engine. It must see that folder under the same path.")
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return torch.from_numpy(np.fromfile(path, np.uint8)).to(device)


def whereabouts(device: torch.device) -> dict[str, Any]:
    """What decides how two processes can exchange parcels. Without a GPU, nothing does."""
    if device.type != "cuda":
        return {}
    # torch reports the version that it was built with, which need not be the one that it loaded.
    version = ctypes.c_int()
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so")).ncclGetVersion(
        ctypes.byref(version)
    )
    return {
        "gpu": str(torch.cuda.get_device_properties(device).uuid),
        "nccl": f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}",
        "cumem": os.environ.get("NCCL_CUMEM_ENABLE", "1"),
    }
