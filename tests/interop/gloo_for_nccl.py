"""Lets the NCCL routes of vLLM and NeMo-RL run on a CPU, with gloo in their communicator's place."""

from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist

_OF_A_GPU = (
    *("cuda.Stream", "cuda.stream", "cuda.current_stream", "cuda.empty_cache", "Event"),
    *(f"accelerator.{name}" for name in ("synchronize", "empty_cache", "current_stream")),
    *("accelerator.current_device_index", "Tensor.record_stream"),
)


class Communicator:
    """Between a sender and one engine rank, which meet in a file."""

    device = torch.device("cpu")

    def __init__(self, path, rank):
        self._group = dist.ProcessGroupGloo(dist.FileStore(str(path), 2), rank, 2, timedelta(seconds=120))

    def broadcast(self, tensor, src, stream=None):
        self._group.broadcast(tensor, src).wait()


@contextmanager
def without_streams():
    stock = torch.empty

    def empty(*size, device=None, **options):
        return stock(*size, device="cpu" if device == "cuda" else device, **options)

    with ExitStack() as stack:
        for name in _OF_A_GPU:
            stack.enter_context(patch(f"torch.{name}", MagicMock()))
        stack.enter_context(patch("torch.empty", empty))
        yield
