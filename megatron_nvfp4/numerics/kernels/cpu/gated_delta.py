"""A gated delta layer's convolution and recurrence. Each sum goes from its first term to its last."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_nvfp4.numerics.kernels import UNIT_EPSILON
from megatron_nvfp4.numerics.kernels.cpu.compiling import compiled, inline
from megatron_nvfp4.numerics.kernels.cpu.exponentials import exp
from megatron_nvfp4.numerics.kernels.cpu.threads import split

_MULTIPLICATIONS_A_THREAD = 1 << 20


def convolve(
    x: Tensor, taps: Tensor, spans: Tensor, step: int, most_queries: int,
    windows: Tensor | None, lines: Tensor | None,
) -> Tensor:  # fmt: skip
    total, kept = torch.zeros(x.shape), taps.shape[1] - 1
    for (first, count, _, seen), (own, copy, after) in zip(
        spans.tolist(), _lines(lines, len(spans)).tolist(), strict=True
    ):
        rows, earlier = slice(first, first + count * step, step), x.new_zeros(kept, x.shape[1])
        if windows is not None and own >= 0 and seen > count:
            earlier = windows[own].T
        inputs = torch.cat([earlier, x[rows]])
        for tap, weights in enumerate(taps.float().T):
            total[rows] += inputs[tap : tap + count] * weights
        for line, end in ((own, count), (copy, after)):
            if windows is not None and line >= 0 and 0 < end <= count:
                windows[line] = inputs[end : end + kept].T
    return (total / (1 + exp(-total))).to(x.dtype)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, write: Tensor, forget: Tensor, log_rate: Tensor, bias: Tensor,
    spans: Tensor, step: int, most_queries: int, matrices: Tensor | None, lines: Tensor | None,
) -> Tensor:  # fmt: skip
    out = torch.zeros(value.shape)
    floats = (x.detach().float().contiguous() for x in (query, key, value, write, forget, log_rate, bias))
    stored = torch.empty(0, 0, 0, 0) if matrices is None else matrices
    arrays = (x.numpy() for x in (*floats, spans.contiguous(), _lines(lines, len(spans)), stored, out))
    least = _MULTIPLICATIONS_A_THREAD // (len(value) * value.shape[2] * key.shape[2] + 1) + 1
    split(_recur, value.shape[1], least, *arrays, step)
    return out.to(value.dtype)


def _lines(lines: Tensor | None, sequences: int) -> Tensor:
    return torch.full((sequences, 3), -1, dtype=torch.int32) if lines is None else lines.contiguous()


@inline
def _inverse_length(x: Any) -> float:
    total = 0.0
    for element in x:
        total += np.float64(element) * element
    return 1 / math.sqrt(total + UNIT_EPSILON)


@compiled
def _recur(
    first_head: int, last_head: int, query: Any, key: Any, value: Any, write: Any, forget: Any,
    log_rate: Any, bias: Any, spans: Any, lines: Any, matrices: Any, out: Any, step: int,
) -> None:  # fmt: skip
    """The state is held as [keys, values], so that vector lanes are different sums."""
    sharing, keys, values = value.shape[1] // key.shape[1], key.shape[2], value.shape[2]
    state, change = np.empty((keys, values), np.float32), np.empty(values, np.float32)
    for sequence in range(len(spans)):
        first, count, _, seen = spans[sequence]
        own, copy, after = lines[sequence]
        for head in range(first_head, last_head):
            continues, rate = own >= 0 and seen > count, math.exp(np.float64(log_rate[head]))
            for i in range(keys):
                for j in range(values):
                    state[i, j] = matrices[own, head, j, i] if continues else 0
            for token in range(count):
                row = first + token * step
                q, k, result = query[row, head // sharing], key[row, head // sharing], out[row, head]
                x = np.float64(forget[row, head]) + bias[head]
                decay = np.float32(math.exp(-rate * (max(x, 0.0) + math.log1p(math.exp(-abs(x))))))
                strength = np.float32(1 / (1 + math.exp(-np.float64(write[row, head]))))
                key_scale = np.float32(_inverse_length(k))
                query_scale = np.float32(_inverse_length(q) / math.sqrt(keys))
                for j in range(values):
                    change[j] = value[row, head, j]
                for i in range(keys):
                    unit = k[i] * key_scale
                    for j in range(values):
                        state[i, j] *= decay
                        change[j] -= state[i, j] * unit
                for i in range(keys):
                    written, read = k[i] * key_scale * strength, q[i] * query_scale
                    for j in range(values):
                        state[i, j] += change[j] * written
                        result[j] += state[i, j] * read
                for line, end in ((own, count), (copy, after)):
                    if line >= 0 and token + 1 == end:
                        for j in range(values):
                            for i in range(keys):
                                matrices[line, head, j, i] = state[i, j]
