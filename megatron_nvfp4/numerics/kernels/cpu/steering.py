"""The definition of a cached key's codes. Each operation is one float32 rounding, in the order written."""

from functools import reduce

import torch
from torch import Tensor

from megatron_nvfp4.formats import NVFP4, Format
from megatron_nvfp4.numerics import minifloat, reference
from megatron_nvfp4.numerics.kernels import STEERING_CAUTION, STEERING_MOVES
from megatron_nvfp4.numerics.kernels.cpu.rowwise import _sum_by_halves


def steer(
    queries: Tensor, key: Tensor, codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: Format
) -> Tensor:
    is_narrow = isinstance(fmt, NVFP4)
    sign, largest = (0x8, 0x7) if is_narrow else (0x80, 0x7E)

    def packed(loose: Tensor) -> Tensor:
        return minifloat.pack_nibbles(loose) if is_narrow else loose

    exact, rounded = key.float(), reference.dequantize(codes, scales, amax, fmt)
    nearest = minifloat.unpack_nibbles(codes) if is_narrow else codes
    size = (nearest & sign - 1).short() + torch.where(exact.abs() > rounded.abs(), 1, -1)
    other = nearest & sign | size.clamp(0, largest).byte()
    error, step = rounded - exact, reference.dequantize(packed(other), scales, amax, fmt) - rounded

    heads = queries.float().unbind(1)
    power = reduce(torch.add, (head * head for head in heads))
    caution = _sum_by_halves(power) * (STEERING_CAUTION / key.shape[1])
    curvature, misses = power + caution, [_sum_by_halves(head * error) for head in heads]
    moved = torch.zeros_like(nearest, dtype=torch.bool)
    for _ in range(STEERING_MOVES):
        slope = reduce(torch.add, map(torch.mul, heads, misses), caution * error)
        change = step * ((slope + slope) + step * curvature)
        best, at = change.where(change < 0, 0).min(1, keepdim=True)  # the first of equals
        if not best.any():
            break
        chosen = (torch.arange(key.shape[1]) == at) & (best < 0)
        taken = step.gather(1, at).where(best < 0, 0)
        misses = [miss + head.gather(1, at) * taken for head, miss in zip(heads, misses, strict=True)]
        error, step, moved = error.where(~chosen, error + step), step.where(~chosen, -step), moved ^ chosen
    return packed(other.where(moved, nearest))
