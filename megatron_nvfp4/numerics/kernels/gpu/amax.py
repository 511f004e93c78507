"""Largest magnitudes. They are compared as integers, where NaN is above everything else."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.memory import address_table, dense, locate, matrix_at

_TILE = 8192


def row_amax(x: Tensor) -> Tensor:
    rows, width = x.shape
    amax = x.new_empty(rows, dtype=torch.float32)
    columns = min(triton.next_power_of_2(width), 1024)
    tile_rows = 4096 // columns
    _row_amax[(triton.cdiv(rows, tile_rows),)](dense(x), amax, rows, width, tile_rows, columns)
    return amax


def matrix_amax(matrices: list[Tensor]) -> Tensor:
    matrices, addresses = locate(matrices)
    bits = matrices[0].new_zeros(len(matrices), dtype=torch.int32)
    size = matrices[0].numel()
    grid = triton.cdiv(size, _TILE), len(matrices)
    _matrix_amax[grid](matrices[0], address_table(addresses, matrices[0]), bits, size, _TILE)
    return bits.view(torch.float32)


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit(do_not_specialize=["rows"])
def _row_amax(
    x: tl.tensor,
    amax: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    top = tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row[:, None] < rows) & (column < WIDTH)
        top = tl.maximum(top, _magnitude_bits(tl.load(x + row[:, None] * WIDTH + column, inside, 0.0)))
    tl.store(amax + row, tl.max(top, 1).to(tl.float32, bitcast=True), row < rows)


@triton.jit
def _matrix_amax(
    first: tl.tensor, table: tl.tensor, bits: tl.tensor, size: tl.int64, TILE: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    x = tl.load(matrix_at(first, table, tl.program_id(1)) + index, index < size, 0.0)
    tl.atomic_max(bits + tl.program_id(1), tl.max(_magnitude_bits(x)), sem="relaxed")
