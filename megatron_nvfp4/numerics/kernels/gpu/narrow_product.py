"""The grouped product for few rows an expert: it reads packed weights and widens them in registers.

The weights are the left operand, because tensor cores take that one from registers and allow the
right one to be thin. The sum runs in the order of `wide_product`, so both give the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_nvfp4.numerics.kernels import Operand
from megatron_nvfp4.numerics.kernels.gpu import minifloat
from megatron_nvfp4.numerics.kernels.gpu.activation import activate
from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, await_products, starts_early
from megatron_nvfp4.numerics.kernels.gpu.interleaved import interleaved_pairs, interleaves
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense
from megatron_nvfp4.numerics.kernels.gpu.outer_scales import apply_outer_scales, scale_settings
from megatron_nvfp4.numerics.kernels.gpu.tiles import Tiling
from megatron_nvfp4.numerics.kernels.gpu.tilings import fitted

# An expert's last tile is computed at this height if that holds its rows. Taller tiles come faster through
# the copy engine, unless they must be gathered.
_LOW = tl.constexpr(32)


def narrow_product(
    x: Operand, weights: Operand, tiles: Tensor, tiling: Tiling, dtype: torch.dtype,
    bias: Tensor | None = None, sources: Tensor | None = None, probs: Tensor | None = None,
    tiles_are_old: bool = False,
) -> Tensor:  # fmt: skip
    """`x` is BF16, and its width a multiple of 32. With `sources`, the sorted rows are those rows of `x`.

    With `probs`, the result is the product's SwiGLU. `tiles_are_old` says that an earlier launch has
    waited for the table, which can then be read while the last one still runs.
    """
    assert weights.format is not None and weights.scales is not None
    values, (experts, outputs, _), parts = dense(x.values), weights.values.shape, 1 if probs is None else 2
    length, width = values.shape[1], outputs // parts
    out = values.new_empty(len(values if sources is None else sources), width, dtype=dtype)
    if not len(out):
        return out
    tiling = fitted(tiling, length)
    words = dense(weights.values).view(torch.int32).view(experts * parts, width, -1)
    block = [parts, tiling.columns // parts, tiling.depth // 4 // weights.format.codes_per_byte]
    is_copied = sources is None and tiling.rows > _LOW.value
    _narrow_product[(len(tiles) * triton.cdiv(width, block[1]),)](
        values, TensorDescriptor.from_tensor(values, [tiling.rows, tiling.depth]) if is_copied else None,
        sources, probs, TensorDescriptor.from_tensor(words, block), dense(weights.scales), out, tiles,
        optional_dense(bias), optional_dense(x.amax), optional_dense(weights.amax), int(tiles_are_old),
        width, length, weights.format.block_size, interleaves(x.format, length),
        *scale_settings(x.format, weights.format), tiling.rows, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=False,
        launch_pdl=starts_early(out),
    )  # fmt: skip
    return out


@triton.jit(
    do_not_specialize=["tiles_are_old"],
    do_not_specialize_on_alignment=["sources", "probs", "bias", "x_amax", "weight_amax"],
)
def _narrow_product(
    x: tl.tensor, x_tiles: tl.tensor, sources: tl.tensor, probs: tl.tensor, codes: tl.tensor,
    scales: tl.tensor, out: tl.tensor, tiles: tl.tensor, bias: tl.tensor, x_amax: tl.tensor,
    weight_amax: tl.tensor, tiles_are_old: tl.tensor,
    WIDTH: tl.constexpr, LENGTH: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
    UNIT: tl.constexpr, PER_TOKEN: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    across: tl.constexpr = (WIDTH + codes.block_shape[1] - 1) // codes.block_shape[1]
    tile, left = tiles + 4 * (tl.program_id(0) // across), tl.program_id(0) % across * codes.block_shape[1]
    if tiles_are_old == 0:
        await_inputs()
    # Past the first-level cache, which may hold an older table until the wait.
    expert, start, end = [tl.load(tile + field, cache_modifier=".cg") for field in (0, 1, 2)]
    # If no program waited, the next launch could overtake the last one.
    if start >= end and tl.program_id(0) > 0:
        return
    await_inputs()
    if start >= end:
        return
    if ROWS > _LOW and end - start <= _LOW:
        _multiply_tile(
            x, None, sources, probs, codes, scales, out, bias, x_amax, weight_amax, expert, start, end,
            left, WIDTH, LENGTH, BLOCK, INTERLEAVED, UNIT, PER_TOKEN, _LOW, DEPTH,
        )  # fmt: skip
    else:
        _multiply_tile(
            x, x_tiles, sources, probs, codes, scales, out, bias, x_amax, weight_amax, expert, start, end,
            left, WIDTH, LENGTH, BLOCK, INTERLEAVED, UNIT, PER_TOKEN, ROWS, DEPTH,
        )  # fmt: skip


@triton.jit
def _multiply_tile(
    x: tl.tensor, x_tiles: tl.tensor, sources: tl.tensor, probs: tl.tensor, codes: tl.tensor,
    scales: tl.tensor, out: tl.tensor, bias: tl.tensor, x_amax: tl.tensor, weight_amax: tl.tensor,
    expert: tl.tensor, start: tl.tensor, end: tl.tensor, left: tl.tensor,
    WIDTH: tl.constexpr, LENGTH: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
    UNIT: tl.constexpr, PER_TOKEN: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """With `probs`, the tile has two parts: some columns of the gate, and the same ones of the up matrix."""
    PARTS: tl.constexpr = codes.block_shape[0]
    KEPT: tl.constexpr = codes.block_shape[1]
    COLUMNS: tl.constexpr = PARTS * KEPT
    row, place = start + tl.arange(0, ROWS)[None, :], tl.arange(0, COLUMNS)[:, None]
    # Rows and columns past the edge read their neighbours', and are never stored.
    present = tl.minimum(row, end - 1)
    line = (expert * PARTS + place // KEPT).to(tl.int64) * WIDTH + tl.minimum(left + place % KEPT, WIDTH - 1)
    whole: tl.constexpr = LENGTH % DEPTH == 0
    source = present if sources is None else tl.load(sources + present)
    if ROWS <= _LOW:  # early, where there are registers to spare
        amax, prob = _factors(weight_amax, x_amax, probs, expert, source, present)

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range((LENGTH + DEPTH - 1) // DEPTH):
        depth = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        block = step * (DEPTH // BLOCK) + tl.arange(0, DEPTH // BLOCK)[None, :]
        if x_tiles is None:
            wanted = ((row < end) | (ROWS > _LOW)) & ((depth < LENGTH) | whole)
            values = tl.load(x + source.to(tl.int64) * LENGTH + depth, wanted, 0.0)
        else:
            values = x_tiles.load([start, step * DEPTH]).T
        scale = tl.load(scales + line * (LENGTH // BLOCK) + block, (block < LENGTH // BLOCK) | whole, 0)
        words = codes.load([expert * PARTS, left, step * codes.block_shape[2]])
        words = words.reshape(COLUMNS, codes.block_shape[2]).to(tl.uint32, bitcast=True)
        if INTERLEAVED:
            low, high = words.reshape(COLUMNS, DEPTH // BLOCK, 2).split()
            weights = minifloat.unpair(interleaved_pairs(low, high, minifloat.stored_scale_pair(scale)))
        else:
            weights = _widen_nvfp4(words, scale) if BLOCK == 16 else _widen_mxfp8(words, scale)
        total = tl.dot(weights.reshape(COLUMNS, DEPTH), values, total)
        await_products()

    if ROWS > _LOW:
        amax, prob = _factors(weight_amax, x_amax, probs, expert, source, present)
    if weight_amax is not None:
        total = apply_outer_scales(total * minifloat.PAIR_GAIN, amax, UNIT, PER_TOKEN)
    if bias is not None:
        total += tl.load(bias + line).to(tl.float32)
    if probs is not None:
        gate, up = total.to(out.dtype.element_ty).reshape(2, KEPT, ROWS).permute(1, 2, 0).split()
        total = activate(gate.to(tl.float32), up.to(tl.float32), prob)
    column = left + tl.arange(0, KEPT)[:, None]
    tl.store(out + row.to(tl.int64) * WIDTH + column, total, (row < end) & (column < WIDTH))


@triton.jit
def _factors(
    weight_amax: tl.tensor, x_amax: tl.tensor, probs: tl.tensor, expert: tl.tensor, source: tl.tensor,
    row: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The product of the amaxes, and the router's probability. What is absent is 1."""
    amax = 1.0 if weight_amax is None else tl.load(weight_amax + expert)
    if x_amax is not None:
        amax = tl.load(x_amax + source) * amax
    return amax, 1.0 if probs is None else tl.load(probs + row).to(tl.float32)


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
    first = 2 * tl.arange(0, 2).to(tl.uint32)[None, None, None, :]
    pairs = minifloat.e4m3_pair(words, first, first + 1)
    return minifloat.unpair(minifloat.multiply_pairs(pairs, factor[:, :, None, None]))
