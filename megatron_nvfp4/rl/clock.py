"""The time at which the GPU has done all that it was given."""

import time

import torch


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
