"""The MXFP8 quantizer."""

import triton
import triton.language as tl

from megatron_nvfp4.numerics.kernels.gpu import minifloat
from megatron_nvfp4.numerics.kernels.gpu.activation import activate
from megatron_nvfp4.numerics.kernels.gpu.memory import matrix_at


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["probs"])
def quantize_mxfp8(
    first: tl.tensor, table: tl.tensor, probs: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    products: tl.tensor, rows: tl.int64, BLOCKS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    matrix = tl.program_id(1)
    block = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.arange(0, 32)[None, :]
    inside = block < rows * BLOCKS
    source = matrix_at(first, table, matrix) + block * 32 + column
    if probs is None:
        x = tl.load(source, inside, 0.0).to(tl.float32)
    else:
        row = block // BLOCKS
        gate = tl.load(source + row * (32 * BLOCKS), inside, 0.0).to(tl.float32)
        up = tl.load(source + (row + 1) * (32 * BLOCKS), inside, 0.0).to(tl.float32)
        prob = tl.load(probs + row, inside, 0.0).to(tl.float32)
        x = activate(gate, up, prob).to(first.dtype.element_ty).to(tl.float32)

    code, exponent = encode_blocks(x)
    block += matrix * rows * BLOCKS
    tl.store(codes + block * 32 + column, code, inside)
    tl.store(scales + block, exponent.to(tl.uint8), inside)
    if products is not None:
        tl.store(
            products + block * 32 + column,
            minifloat.decode_e4m3(code) * minifloat.decode_e8m0(exponent),
            inside,
        )


@triton.jit
def encode_blocks(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The codes of float32 [blocks, 32], and their scales as a column."""
    # The maximum with zero drops NaN, which a block's scale skips.
    peak = tl.max(tl.maximum(tl.abs(x), 0.0), 1, keep_dims=True)
    bits = minifloat.bits_of(peak * (1 / 448))
    exponent = tl.where(bits <= 0x400000, 0, tl.minimum((bits + 0x7FFFFF) >> 23, 254))
    y = x * minifloat.decode_e8m0(254 - exponent)
    size = minifloat.round_e4m3(tl.abs(y))
    code = tl.where(y == y, minifloat.e4m3_byte(size) | ((minifloat.bits_of(y) >> 24) & 0x80), 0x7F)
    return code.to(tl.uint8), exponent
