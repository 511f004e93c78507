"""exp and attention. PyTorch's own round an element differently at the end of a vector."""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from megatron_nvfp4.numerics.kernels.cpu.compiling import compiled, inline
from megatron_nvfp4.numerics.kernels.cpu.threads import split

_TAYLOR = tuple(1 / math.factorial(power) for power in reversed(range(9)))
_LN2 = math.log(2)
_ELEMENTS_A_THREAD = 1 << 17


def exp(x: Tensor) -> Tensor:
    """Of float32 values."""
    out = x.detach().clone(memory_format=torch.contiguous_format)
    split(_exp_in_place, out.numel(), _ELEMENTS_A_THREAD, out.view(-1).numpy())
    return out


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, slots: Tensor | None,
    step: int, most_queries: int, scale: float,
) -> Tensor:  # fmt: skip
    out = torch.zeros(*query.shape[:2], value.shape[2])
    halves = (tensor.detach().contiguous().view(torch.uint16).numpy() for tensor in (key, value))
    table = np.empty((0, 0), np.int32) if slots is None else slots.contiguous().numpy()
    arrays = query.detach().float().contiguous().numpy(), *halves, spans.contiguous().numpy(), table
    split(
        _attend,
        query.shape[1],
        _ELEMENTS_A_THREAD // (64 * len(query) + 1) + 1,
        *arrays,
        step,
        scale,
        out.numpy(),
    )
    return out.to(query.dtype)


@inline
def _exp(x: Any) -> Any:
    """In float64 and with basic operations alone, so that vector and scalar code agree."""
    wide = np.float64(-110.0 if x < -110.0 else 90.0 if x > 90.0 else x)
    shifted = wide * (1 / _LN2) + 1.5 * 2.0**52  # its low bits now hold the nearest whole number
    rest, series = wide - (shifted - 1.5 * 2.0**52) * _LN2, 0.0
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    power = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    return np.float32(series * power)


@compiled
def _exp_in_place(start: int, stop: int, values: Any) -> None:
    for index in range(np.uint64(start), np.uint64(stop)):
        values[index] = _exp(values[index])


@inline
def _widen(half: Any) -> Any:
    return np.uint32(half << 16).view(np.float32)


@numba.njit(fastmath={"reassoc"})
def _dot(query: Any, key: Any) -> Any:
    """The compiler chooses the order, once, for a head's width."""
    total = np.float32(0)
    for index in range(len(query)):
        total += query[index] * _widen(key[index])
    return total


@compiled
def _attend(
    first_head: int, last_head: int, query: Any, key: Any, value: Any, spans: Any, slots: Any,
    step: int, scale: float, out: Any,
) -> None:  # fmt: skip
    group, width = query.shape[1] // key.shape[1], value.shape[2]
    for sequence in range(len(spans)):
        first_query, queries, first_key, keys = spans[sequence]
        rows, scores = np.empty(keys, np.int64), np.empty(keys, np.float32)
        for position in range(keys):
            rows[position] = slots[first_key, position] if len(slots) else first_key + position * step
        for head in range(first_head, last_head):
            for index in range(queries):
                row, seen = first_query + index * step, keys - queries + index + 1
                own, mixed = query[row, head], out[row, head]
                peak, total = np.float32(-np.inf), 0.0
                for position in range(seen):
                    scores[position] = _dot(own, key[rows[position], head // group]) * np.float32(scale)
                    peak = max(peak, scores[position])
                for position in range(seen):
                    scores[position] = _exp(scores[position] - peak)
                for position in range(seen):
                    weight, line = scores[position], value[rows[position], head // group]
                    total += weight
                    for column in range(width):
                        mixed[column] += weight * _widen(line[column])
                for column in range(width):
                    mixed[column] /= total
