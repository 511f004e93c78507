"""The grouped product for few rows an expert: it reads packed weights and widens them in registers.

The weights are the left operand, because tensor cores take that one from registers and allow the
right one to be thin. The sum runs in the order of `wide_product`, so both give the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics.kernels.gpu import minifloat
from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, await_products, starts_early
from megatron_nvfp4.numerics.kernels.gpu.interleaved import interleaved_pairs
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense
from megatron_nvfp4.numerics.kernels.gpu.outer_scales import apply_outer_scales
from megatron_nvfp4.numerics.kernels.gpu.tiles import Tiling, tile_table


def narrow_product(
    x: Tensor,
    x_amax: Tensor | None,
    sources: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    weight_amax: Tensor | None,
    fmt: Format,
    counts: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    scale_settings: tuple[float, bool],
    tiling: Tiling,
    interleaved: bool,
) -> Tensor:
    """`x` is BF16, and its width a multiple of 32."""
    rows, length, width = len(x if sources is None else sources), x.shape[1], codes.shape[1]
    out = x.new_empty(rows, width, dtype=dtype)
    if not rows:
        return out
    tiles = tile_table(counts, len(codes), rows, tiling.rows)
    words = dense(codes).view(torch.int32).flatten(0, 1)
    block = [tiling.columns, tiling.depth // 4 // fmt.codes_per_byte]
    x = dense(x)
    _narrow_product[(len(tiles) * triton.cdiv(width, tiling.columns),)](
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]) if sources is None else x,
        optional_dense(sources), TensorDescriptor.from_tensor(words, block),
        dense(scales), out, tiles, optional_dense(bias), optional_dense(x_amax), optional_dense(weight_amax),
        width, length, fmt.block_size, interleaved, *scale_settings,
        tiling.rows, tiling.columns, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=False, launch_pdl=starts_early(x),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["sources", "bias", "x_amax", "weight_amax"])
def _narrow_product(
    x: tl.tensor, sources: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, tiles: tl.tensor,
    bias: tl.tensor, x_amax: tl.tensor, weight_amax: tl.tensor,
    WIDTH: tl.constexpr, LENGTH: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
    UNIT: tl.constexpr, PER_TOKEN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = tiles + 4 * (tl.program_id(0) // across)
    expert, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if start >= end:
        return
    left = tl.program_id(0) % across * COLUMNS
    row, column = start + tl.arange(0, ROWS)[None, :], left + tl.arange(0, COLUMNS)[:, None]
    # Columns past the edge read other weights, and are never stored.
    line = expert.to(tl.int64) * WIDTH + tl.minimum(column, WIDTH - 1)
    whole: tl.constexpr = LENGTH % DEPTH == 0
    source = row if sources is None else tl.load(sources + row, row < end, 0)
    if weight_amax is not None and ROWS <= 32:  # early, where there are registers to spare
        amax = _amax(weight_amax + expert, x_amax, source, row < end)

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range((LENGTH + DEPTH - 1) // DEPTH):
        depth = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        block = step * (DEPTH // BLOCK) + tl.arange(0, DEPTH // BLOCK)[None, :]
        if sources is None:
            values = x.load([start, step * DEPTH]).T
        else:
            wanted = (row < end) & ((depth < LENGTH) | whole)
            values = tl.load(x + source.to(tl.int64) * LENGTH + depth, wanted, 0.0)
        scale = tl.load(scales + line * (LENGTH // BLOCK) + block, (block < LENGTH // BLOCK) | whole, 0)
        words = codes.load([expert * WIDTH + left, step * codes.block_shape[1]]).to(tl.uint32, bitcast=True)
        if INTERLEAVED:
            low, high = words.reshape(COLUMNS, DEPTH // BLOCK, 2).split()
            weights = minifloat.unpair(interleaved_pairs(low, high, minifloat.stored_scale_pair(scale)))
        else:
            weights = _widen_nvfp4(words, scale) if BLOCK == 16 else _widen_mxfp8(words, scale)
        total = tl.dot(weights.reshape(COLUMNS, DEPTH), values, total)
        await_products()

    if weight_amax is not None:
        if ROWS > 32:
            amax = _amax(weight_amax + expert, x_amax, source, row < end)
        total = apply_outer_scales(total * minifloat.PAIR_GAIN, amax, UNIT, PER_TOKEN)
    if bias is not None:
        total += tl.load(bias + line).to(tl.float32)
    tl.store(out + row.to(tl.int64) * WIDTH + column, total, (row < end) & (column < WIDTH))


@triton.jit
def _amax(of_weight: tl.tensor, of_rows: tl.tensor, rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    amax = tl.load(of_weight)
    if of_rows is not None:
        amax = tl.load(of_rows + rows, inside) * amax
    return amax


@triton.jit
def _widen_nvfp4(words: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Code times scale, over `PAIR_GAIN`."""
    low, high = words.reshape(scale.shape[0], scale.shape[1], 2).split()
    factor = minifloat.stored_scale_pair(scale)[:, :, None]
    # Four threads share a block; the tensor cores want byte q of both its words from thread q.
    quarter = tl.arange(0, 4).to(tl.uint32)[None, None, :]
    first = minifloat.multiply_pairs(minifloat.e2m1_pair(low[:, :, None], quarter), factor)
    second = minifloat.multiply_pairs(minifloat.e2m1_pair(high[:, :, None], quarter), factor)
    return minifloat.unpair(tl.join(first, second).permute(0, 1, 3, 2))


@triton.jit
def _widen_mxfp8(words: tl.tensor, scale: tl.tensor) -> tl.tensor:
    factor = (minifloat.bits_of(minifloat.decode_e8m0(scale)) >> 16) * 0x10001
    words = words.reshape(scale.shape[0], scale.shape[1], 8)[:, :, :, None]
    pairs = minifloat.e4m3_pair(words, tl.arange(0, 2).to(tl.uint32)[None, None, None, :])
    return minifloat.unpair(minifloat.multiply_pairs(pairs, factor[:, :, None, None]))
