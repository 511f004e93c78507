"""A bare NCCL communicator. vLLM's workers join one by its unique id, which torch's groups keep hidden.

NVIDIA's nccl4py 0.7 returns its handle only once every rank has joined, so it could not abort a blocking join
that a server has refused.
"""

import ctypes
from functools import cache

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError, RunError

_UINT8, _FLOAT32, _SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("content", ctypes.c_byte * 128)]


class Communicator:
    """We are its rank 0. Calls block until the other ranks make theirs, or until `abort`."""

    def __init__(self, size: int, device: torch.device) -> None:
        if device.type != "cuda":
            raise InputError("vLLM takes weights over NCCL, which needs a GPU here. Serve an export instead.")
        self._size, self._device = size, device
        self._handle, self._id = ctypes.c_void_p(), _UniqueId()
        self._stream = torch.cuda.Stream(device)
        _call("ncclGetUniqueId", ctypes.byref(self._id))

    @property
    def unique_id(self) -> bytes:
        return bytes(self._id)

    def join(self) -> None:
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            warm_up = torch.zeros(1, device=self._device)
        _call("ncclCommInitRank", ctypes.byref(self._handle), self._size, self._id, 0)
        self._collective("ncclAllReduce", warm_up, _FLOAT32, _SUM)  # vLLM's workers begin with one

    def broadcast(self, data: Tensor) -> None:
        torch.cuda.set_device(self._device)
        self._collective("ncclBroadcast", data, _UINT8, 0)

    def abort(self) -> None:
        if self._handle:
            _library().ncclCommAbort(self._handle)
        self._handle = ctypes.c_void_p()

    def _collective(self, name: str, tensor: Tensor, kind: int, operation_or_root: int) -> None:
        address, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        _call(name, address, address, count, kind, operation_or_root, self._handle, stream)
        self._stream.synchronize()


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnccl.so.2")  # the copy that torch has loaded
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        reason = _library().ncclGetErrorString(status).decode()
        raise RunError(f"{name} failed: {reason}. Run with NCCL_DEBUG=WARN for the cause.")
