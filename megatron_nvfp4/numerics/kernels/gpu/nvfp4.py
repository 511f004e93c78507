"""The NVFP4 quantizer. A thread owns one block, and holds its 16 elements as 16 scalars."""

import triton
import triton.language as tl

from megatron_nvfp4.numerics.kernels.gpu import minifloat
from megatron_nvfp4.numerics.kernels.gpu.activation import activate
from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs
from megatron_nvfp4.numerics.kernels.gpu.interleaved import store_interleaved
from megatron_nvfp4.numerics.kernels.gpu.memory import matrix_at
from megatron_nvfp4.numerics.kernels.gpu.nvfp4_block import encode_block


@triton.jit(
    do_not_specialize=["rows", "amax_stride"],
    do_not_specialize_on_alignment=["probs", "amaxes"],
)
def quantize_nvfp4(
    first: tl.tensor, table: tl.tensor, probs: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    products: tl.tensor, rows: tl.int64, amaxes: tl.tensor, amax_stride: tl.tensor,
    SETTINGS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    matrix = tl.program_id(1)
    quantize_tile(
        tl.program_id(0), matrix, matrix_at(first, table, matrix), probs, codes, scales, products, rows,
        amaxes, amax_stride, SETTINGS[0], SETTINGS[1], SETTINGS[2], SETTINGS[3], SETTINGS[4], SETTINGS[5],
    )  # fmt: skip


@triton.jit
def quantize_tile(
    tile: tl.tensor, matrix: tl.tensor, source: tl.tensor, probs: tl.tensor, codes: tl.tensor,
    scales: tl.tensor, products: tl.tensor, rows: tl.int64, amaxes: tl.tensor, amax_stride: tl.tensor,
    BLOCKS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr,
    CEILING: tl.constexpr, ERROR: tl.constexpr, FAST_ERROR: tl.constexpr,
) -> None:  # fmt: skip
    """With `LANES`, that many threads share a row and store its amax. With 0, the amax is given.

    The format's settings must be constants: as arguments they cost 28 registers and a sixth of the speed.
    """
    thread = tl.arange(0, TILE)
    if LANES:
        row = tile.to(tl.int64) * (TILE // LANES) + thread // LANES
        block = row * BLOCKS + thread % LANES
        inside = (row < rows) & (thread % LANES < BLOCKS)
    else:
        block = tile.to(tl.int64) * TILE + thread
        row = (block.to(tl.uint64) // BLOCKS).to(tl.int64)
        inside = block < rows * BLOCKS
        amax = tl.load(amaxes + matrix + row * amax_stride, inside, 1.0)

    if probs is None:
        x = _load_block(source, block, inside)
    else:
        gate = _load_block(source, block + row * BLOCKS, inside)
        up = _load_block(source, block + row * BLOCKS + BLOCKS, inside)
        prob = tl.load(probs + row, inside, 0.0).to(tl.float32)
        x = ()
        for j in tl.static_range(16):
            x += (activate(gate[j], up[j], prob).to(source.dtype.element_ty).to(tl.float32),)

    peak = tl.abs(x[0])
    for j in tl.static_range(1, 16):
        peak = tl.maximum(peak, tl.abs(x[j]), propagate_nan=tl.PropagateNan.ALL)
    if LANES:
        # As integers, NaN is above everything else.
        bits = peak.to(tl.int32, bitcast=True).reshape(TILE // LANES, LANES)
        bits = tl.max(bits, 1, keep_dims=True).broadcast_to(TILE // LANES, LANES)
        amax = bits.reshape(TILE).to(tl.float32, bitcast=True)
        tl.store(amaxes + row, amax, inside & (thread % LANES == 0))

    scale, low, high = tl.map_elementwise(
        encode_block,
        x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7],
        x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15],
        peak, amax,
        tl.full((TILE,), CEILING, tl.float32),
        tl.full((TILE,), ERROR, tl.int32),
        tl.full((TILE,), FAST_ERROR, tl.int1),
    )  # fmt: skip

    block += matrix * rows * BLOCKS
    scale = minifloat.e4m3_byte(scale)
    if codes is not None:
        both = low.to(tl.uint64) | (high.to(tl.uint64) << 32)
        tl.store(codes.to(tl.pointer_type(tl.uint64)) + block, both, inside)
        tl.store(scales + block, scale.to(tl.uint8), inside)
    if products is not None and BLOCKS % 4 == 0:
        store_interleaved(products, block, low, high, minifloat.scale_pair(scale), inside)
    elif products is not None:
        at = products.to(tl.pointer_type(tl.uint32)) + block[:, None] * 8 + tl.arange(0, 4)[None, :]
        tl.store(at, _product_pairs(low, scale), inside[:, None])
        tl.store(at + 4, _product_pairs(high, scale), inside[:, None])


@triton.jit
def _load_block(source: tl.tensor, block: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Four numbers at a time, so that one access gives a thread its own elements and none move."""
    x: tl.tuple = ()
    quad = tl.arange(0, 4)[None, :]
    if source.dtype.element_ty == tl.bfloat16:
        at = source.to(tl.pointer_type(tl.uint32)) + block[:, None] * 8 + quad
        words = _columns(tl.load(at, inside[:, None], 0)) + _columns(tl.load(at + 4, inside[:, None], 0))
        for j in tl.static_range(8):
            x += (minifloat.float_of(words[j] << 16), minifloat.float_of(words[j] & 0xFFFF0000))
    else:
        for j in tl.static_range(0, 16, 4):
            x += _columns(
                tl.load(source + block[:, None] * 16 + j + quad, inside[:, None], 0.0).to(tl.float32)
            )
    return x


@triton.jit
def _columns(quads: tl.tensor) -> tl.tuple:
    even, odd = quads.reshape(quads.shape[0], 2, 2).split()
    a, c = even.split()
    b, d = odd.split()
    return a, b, c, d


@triton.jit
def _product_pairs(word: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A word's eight codes times their scale, as four BF16 pairs."""
    factor = minifloat.scale_pair(scale)
    pairs: tl.tuple = ()
    for j in tl.static_range(4):
        codes = minifloat.e2m1_pair(word, tl.full(word.shape, j, tl.uint32))
        pairs += (minifloat.times_power_of_two(minifloat.multiply_pairs(codes, factor), 7),)
    return tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3])).reshape(word.shape[0], 4)
