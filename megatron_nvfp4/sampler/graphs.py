"""Captures a sampler's decoding steps as CUDA graphs, each in the memory of the one before."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


class Graphs:
    """Only the newest graph may be replayed.

    PyTorch keeps a dead graph's own pool until its cache is emptied, and cannot empty it during a capture.
    So with a pool for each graph, a long run would fill the GPU.
    """

    def __init__(self, device: torch.device, step_fits: bool = True) -> None:
        self.device, self.usable = device, step_fits and device.type == "cuda"
        self._newest: torch.cuda.CUDAGraph | None = None  # a pool can be joined only while a graph holds it

    def capture(self, step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """The graph, and the tensor that each replay fills."""
        # Not `torch.cuda.graph`, which first gives all cached memory back to the driver.
        graph, pool = torch.cuda.CUDAGraph(), None if self._newest is None else self._newest.pool()
        with torch.cuda.stream(_capturing_stream(self.device)):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        self._newest = graph
        return graph, result


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
