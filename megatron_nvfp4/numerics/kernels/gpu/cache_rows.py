"""From rotated queries and keys to the rows of a quantized cache, in two launches."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.formats import NVFP4, CacheFields, CacheFormat, Format
from megatron_nvfp4.numerics.kernels.gpu import minifloat, mxfp8
from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense
from megatron_nvfp4.numerics.kernels.gpu.nvfp4 import _load_block
from megatron_nvfp4.numerics.kernels.gpu.nvfp4_block import encode_block
from megatron_nvfp4.numerics.kernels.gpu.quantize import _ERRORS
from megatron_nvfp4.numerics.kernels.gpu.steering import load_heads, steered

_SPREAD_ROWS = 64
_WARP = tl.constexpr(32)


def spread(query: Tensor, key: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    padded, width = rotation.shape
    outs = query.new_empty(*query.shape[:2], padded), key.new_empty(*key.shape[:2], padded)
    rows = [out.numel() // padded for out in outs]
    _spread[(sum(triton.cdiv(count, _SPREAD_ROWS) for count in rows),)](
        dense(query), dense(key), dense(rotation), *outs, *rows, width, padded, _SPREAD_ROWS,
        enable_fp_fusion=False, launch_pdl=starts_early(query),
    )  # fmt: skip
    return outs


def pack_rows(
    query: Tensor, key: Tensor, value: Tensor, key_format: Format | None, value_format: Format | None,
    out_rows: Tensor, lines: Tensor | None,
) -> None:  # fmt: skip
    (tokens, heads, width), (token_step, head_step, step) = key.shape, value.stride()
    # Values are read where the projection left them, between the queries and keys.
    if step != 1 or token_step % 16 or head_step % 16 or value.data_ptr() % 16:
        value, token_step, head_step = dense(value), heads * width, width
    key_fields, value_fields = CacheFormat(key_format, value_format).fields(width)
    rows, together = tokens * heads, _WARP.value * NVFP4.block_size // width
    _pack_rows[(rows + triton.cdiv(rows, together),)](
        dense(query), dense(key), value, out_rows, optional_dense(lines), rows, token_step // 16,
        head_step // 16, _described(key_fields, key_format), _described(value_fields, value_format),
        value_fields.scales.stop, out_rows.shape[2], query.shape[1] // heads, heads, width, together,
        num_warps=1, enable_fp_fusion=False, launch_pdl=starts_early(key),
    )  # fmt: skip


def _described(fields: CacheFields, fmt: Format | None) -> tuple[int, ...]:
    """The bits of a code; where codes, amax and scales start; and NVFP4's settings for `encode_block`."""
    settings = (
        (fmt.ceiling, _ERRORS[fmt.four_over_six], int(fmt.fast_error)) if isinstance(fmt, NVFP4) else ()
    )
    return 8 // fmt.codes_per_byte if fmt else 16, *(field.start for field in fields), *settings


@triton.jit(do_not_specialize=["query_rows", "key_rows"])
def _spread(
    query: tl.tensor, key: tl.tensor, rotation: tl.tensor, query_out: tl.tensor, key_out: tl.tensor,
    query_rows: tl.int64, key_rows: tl.int64, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    tile, query_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(query_rows, ROWS)
    if tile < query_tiles:
        x, out, rows = query, query_out, query_rows
    else:
        x, out, rows, tile = key, key_out, key_rows, tile - query_tiles
    row, column = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    real = (column < WIDTH) | (WIDTH == PADDED)
    heads = tl.load(x + row * WIDTH + column, (row < rows) & real, 0.0)
    signs = tl.load(rotation + tl.arange(0, PADDED)[:, None] * WIDTH + column, real, 0.0)
    tl.store(out + row * PADDED + column, tl.dot(heads, signs.T), row < rows)


@triton.jit(
    do_not_specialize=["rows", "token_blocks", "head_blocks"], do_not_specialize_on_alignment=["lines"]
)
def _pack_rows(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, lines: tl.tensor, rows: tl.tensor,
    token_blocks: tl.int64, head_blocks: tl.int64, KEY: tl.constexpr, VALUE: tl.constexpr, USED: tl.constexpr,
    ROW_BYTES: tl.constexpr, SHARING: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:  # fmt: skip
    """A warp takes one key, or `TOGETHER` values, so that no value waits for the rounds of steering.

    The values' strides are counted in blocks of 16.
    """
    await_inputs()
    program = tl.program_id(0)
    if program < rows:
        own = program.to(tl.int64)
        stored = _row_at(out, lines, program, HEADS, ROW_BYTES)
        _store_key(query + own * (SHARING * WIDTH), key + own * WIDTH, stored, KEY, SHARING, WIDTH)
    else:
        # Past the end, the last row is written again.
        row = tl.minimum((program - rows) * TOGETHER + tl.arange(0, TOGETHER), rows - 1)[:, None]
        first_block = row // HEADS * token_blocks + row % HEADS * head_blocks
        targets = _row_at(out, lines, row, HEADS, ROW_BYTES)
        _store_values(value, first_block, targets, VALUE, WIDTH)
        if USED < ROW_BYTES:
            filler = ROW_BYTES - 16 + tl.arange(0, 16)[None, :]
            tl.store(targets + filler, 0, filler >= USED)


@triton.jit
def _row_at(
    out: tl.tensor, lines: tl.tensor, row: tl.tensor, HEADS: tl.constexpr, ROW_BYTES: tl.constexpr
) -> tl.tensor:
    line = row // HEADS if lines is None else tl.load(lines + row // HEADS)
    return out + (line.to(tl.int64) * HEADS + row % HEADS) * ROW_BYTES


@triton.jit
def _store_key(
    queries: tl.tensor, key: tl.tensor, stored: tl.tensor, FORMAT: tl.constexpr, SHARING: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, WIDTH)[None, :]
    exact, heads = tl.load(key + column), load_heads(queries, SHARING, WIDTH)
    if FORMAT[0] == 16:
        tl.store((stored + FORMAT[1]).to(key.dtype) + column, exact)
    elif FORMAT[0] == 8:
        nearest, exponent = _mxfp8_codes(exact, stored, FORMAT)
        factor = minifloat.decode_e8m0(exponent).broadcast_to(WIDTH // 32, 32).reshape(1, WIDTH)
        code = steered(queries, heads, exact, nearest.to(tl.int32), factor, True)
        tl.store(stored + FORMAT[1] + column, code.to(tl.uint8))
    else:
        # Each thread encodes the whole block in which its own columns lie, so no code has to change threads.
        thread = tl.arange(0, _WARP)
        block = thread * (WIDTH // 16) // _WARP
        scale, low, high, amax = _nvfp4_codes(key, block, block, stored, FORMAT, 1)
        own = thread[:, None] * (WIDTH // _WARP) + tl.arange(0, WIDTH // _WARP)[None, :]
        nearest = (tl.where(own % 16 < 8, low[:, None], high[:, None]) >> (own % 8 * 4).to(tl.uint32)) & 0xF
        factor = ((scale * amax) * (1 / FORMAT[4]))[:, None].broadcast_to(own.shape).reshape(1, WIDTH)
        code = steered(queries, heads, exact, nearest.to(tl.int32).reshape(1, WIDTH), factor, False)
        even, odd = code.reshape(WIDTH // 2, 2).split()
        tl.store(stored + FORMAT[1] + tl.arange(0, WIDTH // 2), (even | odd << 4).to(tl.uint8))


@triton.jit
def _store_values(
    value: tl.tensor, first_block: tl.tensor, stored: tl.tensor, FORMAT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """`first_block` and `stored` are [rows, 1]."""
    if FORMAT[0] == 4:
        within = tl.arange(0, WIDTH // 16)[None, :]
        block, index = (first_block + within).reshape(_WARP), tl.arange(0, _WARP) % (WIDTH // 16)
        stored = stored.broadcast_to(stored.shape[0], WIDTH // 16).reshape(_WARP)
        _, low, high, _ = _nvfp4_codes(value, block, index, stored, FORMAT, first_block.shape[0])
        both = low.to(tl.uint64) | (high.to(tl.uint64) << 32)
        tl.store((stored + FORMAT[1]).to(tl.pointer_type(tl.uint64)) + index, both)
    else:
        column = tl.arange(0, WIDTH)[None, :]
        exact = tl.load(value + first_block * 16 + column)
        if FORMAT[0] == 8:
            tl.store(stored + FORMAT[1] + column, _mxfp8_codes(exact, stored, FORMAT)[0])
        else:
            tl.store((stored + FORMAT[1]).to(value.dtype) + column, exact)


@triton.jit
def _mxfp8_codes(x: tl.tensor, stored: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of [rows, width]. It stores the scales, and also gives them, as a column."""
    blocks: tl.constexpr = x.shape[1] // 32
    codes, exponent = mxfp8.encode_blocks(x.to(tl.float32).reshape(x.shape[0] * blocks, 32))
    scales = exponent.to(tl.uint8).reshape(x.shape[0], blocks)
    tl.store(stored + FORMAT[3] + tl.arange(0, blocks)[None, :], scales)
    return codes.reshape(x.shape), exponent


@triton.jit
def _nvfp4_codes(
    source: tl.tensor, block: tl.tensor, index: tl.tensor, stored: tl.tensor, FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """`encode_block`'s results and the row's amax, for each thread's `block`, the `index`th of its row.

    It stores the scales and the amax. Threads that share one write the same bytes.
    """
    x = _load_block(source, block, tl.full(block.shape, True, tl.int1))
    # As integers, NaN is above everything else, and keeps the bits that a CPU stores.
    peak = minifloat.bits_of(x[0]) & 0x7FFFFFFF
    for j in tl.static_range(1, 16):
        peak = tl.maximum(peak, minifloat.bits_of(x[j]) & 0x7FFFFFFF)
    top = tl.max(peak.reshape(ROWS, _WARP // ROWS), 1, keep_dims=True).broadcast_to(ROWS, _WARP // ROWS)
    amax = minifloat.float_of(top.reshape(_WARP))
    scale, low, high = tl.map_elementwise(
        encode_block,
        x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15],
        minifloat.float_of(peak), amax, tl.full(block.shape, FORMAT[4], tl.float32),
        tl.full(block.shape, FORMAT[5], tl.int32), tl.full(block.shape, FORMAT[6], tl.int1),
    )  # fmt: skip
    tl.store((stored + FORMAT[2]).to(tl.pointer_type(tl.float32)) + tl.zeros_like(index), amax)
    tl.store(stored + FORMAT[3] + index, minifloat.e4m3_byte(scale).to(tl.uint8))
    return scale, low, high, amax
