"""Widens packed bytes to 16 or 32 bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.formats import MXFP8, Format
from megatron_nvfp4.numerics.kernels.gpu import minifloat
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense

# Groups of eight elements, which fill one 16-byte store.
_TILE = 512


def widen(codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: Format, dtype: torch.dtype) -> Tensor:
    width = scales.shape[-1] * fmt.block_size
    out = codes.new_empty(*scales.shape[:-1], width, dtype=dtype)
    rows = out.numel() // width
    grid = (triton.cdiv(out.numel(), 8 * _TILE),)
    operands = dense(codes), dense(scales), out, rows
    if isinstance(fmt, MXFP8):
        _widen_mxfp8[grid](*operands, width // 8, _TILE)
    else:
        rows_per_amax = rows // amax.numel() if amax is not None and rows else 1
        _widen_nvfp4[grid](*operands, optional_dense(amax), rows_per_amax, width // 8, _TILE, fmt.ceiling)
    return out


@triton.jit(do_not_specialize=["rows", "rows_per_amax"], do_not_specialize_on_alignment=["amaxes"])
def _widen_nvfp4(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: tl.int64, amaxes: tl.tensor,
    rows_per_amax: tl.tensor, GROUPS: tl.constexpr, TILE: tl.constexpr, CEILING: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * TILE
    # Hiding that neighbouring groups are contiguous keeps each on the thread that will store it.
    offset = tl.max_contiguous(tl.arange(0, TILE), 1)[:, None]
    group = start + offset
    inside = group < rows * GROUPS
    word = tl.load(codes.to(tl.pointer_type(tl.uint32)) + group, inside)
    factor = minifloat.decode_e4m3(tl.load(scales + (group >> 1), inside))
    if amaxes is not None:
        row = (start // GROUPS).to(tl.uint32) + ((start % GROUPS).to(tl.int32) + offset).to(
            tl.uint32
        ) // GROUPS
        amax = tl.load(amaxes + row // rows_per_amax.to(tl.uint32), inside)
        factor = (factor * amax) * (1 / CEILING)
    column = tl.arange(0, 8)[None, :]
    values = minifloat.decode_e2m1((word >> (4 * column).to(tl.uint32)) & 15) * factor
    tl.store(out + group * 8 + column, values, inside)


@triton.jit(do_not_specialize=["rows"])
def _widen_mxfp8(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    inside = group < rows * GROUPS
    at = group * 8 + tl.arange(0, 8)[None, :]
    factor = minifloat.decode_e8m0(tl.load(scales + (group >> 2), inside))
    tl.store(out + at, minifloat.decode_e4m3(tl.load(codes + at, inside)) * factor, inside)
