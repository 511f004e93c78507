"""`attention`'s fixed splits of the keys, in smaller blocks, over the bytes of a quantized cache.

The tensor cores get each code times its block scale, which BF16 holds exactly. A token's outer scale is
applied to its score and to its weight, so it costs one product for the token and none for each element.

One warp takes a tile, and widens the bytes in the registers from which it multiplies them. The tensor cores
ask each thread for scattered columns. So columns and keys are dealt out in an order that gives a thread
whole words of codes, and queries, weights and results are reordered to match.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.formats import CacheFields, CacheFormat, Format
from megatron_nvfp4.numerics.kernels.gpu import minifloat
from megatron_nvfp4.numerics.kernels.gpu.attention import (
    _SPLITS,
    _divided,
    _merge_splits,
    _merged,
    _nothing,
    _own_tile,
    _rows,
)
from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense
from megatron_nvfp4.numerics.kernels.gpu.sums import product_to_add, sum_by_halves

_ROWS, _KEYS = 16, 32


def attend_packed(
    query: Tensor, rows: Tensor, key_format: Format | None, value_format: Format | None, spans: Tensor,
    slots: Tensor | None, step: int, most_queries: int, scale: float,
) -> Tensor:  # fmt: skip
    (count, heads, width), (_, groups, row_bytes) = query.shape, rows.shape
    key, value = CacheFormat(key_format, value_format).fields(width)
    decodes = most_queries == 1 and len(spans) == count and step == 1
    out = (query.new_empty if decodes else query.new_zeros)(query.shape)
    tiles = triton.cdiv(most_queries * (heads // groups), _ROWS)
    parts = query.new_empty(count * heads, _SPLITS, width + 4, dtype=torch.float32) if decodes else None
    _attend_packed[tiles * groups * len(spans), _SPLITS if decodes else 1](
        dense(query), dense(rows), out, parts, dense(spans), slots,
        0 if slots is None else slots.stride(0), step, tiles, scale * math.log2(math.e),
        _described(key, key_format), _described(value, value_format), row_bytes, heads // groups, groups,
        width, _ROWS, _KEYS, _SPLITS,
        num_warps=1, num_stages=5 if decodes else 3, enable_fp_fusion=False, launch_pdl=starts_early(out),
    )  # fmt: skip
    if parts is not None:
        _merge_splits[(count * heads,)](
            parts, out, width, width, _SPLITS,
            num_warps=1, enable_fp_fusion=False, launch_pdl=starts_early(out),
        )  # fmt: skip
    return out


def _described(fields: CacheFields, fmt: Format | None) -> tuple[int, ...]:
    """The bits of a code; where codes, amax and scales start; and what the amax was mapped to."""
    bits, ceiling = (8 // fmt.codes_per_byte, fmt.ceiling) if fmt else (16, 1)
    return bits, *(field.start for field in fields), ceiling


@triton.jit(do_not_specialize=["slots_stride", "step", "tiles"], do_not_specialize_on_alignment=["slots"])
def _attend_packed(
    query: tl.tensor, cache: tl.tensor, out: tl.tensor, parts: tl.tensor, spans: tl.tensor, slots: tl.tensor,
    slots_stride: tl.tensor, step: tl.tensor, tiles: tl.tensor, scale: tl.tensor,
    KEY: tl.constexpr, VALUE: tl.constexpr, ROW_BYTES: tl.constexpr, SHARING: tl.constexpr,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    tile, group, first_query, queries, first_key, keys = _own_tile(spans, tiles, GROUPS)
    if tile * ROWS >= queries * SHARING:
        return
    head, wanted, position, end = _rows(tile, group, first_query, queries, keys, step, SHARING, GROUPS, ROWS)
    column = tl.arange(0, WIDTH)[None, :]
    own = tl.load(query + head * WIDTH + column, wanted, 0.0)
    # A word's pairs take one code from each of its halves.
    own = _dealt(
        _dealt(own.reshape(ROWS * WIDTH * KEY[0] // 32, 32 // KEY[0]), 2, 1).reshape(own.shape), 4, 8
    )

    split = tl.program_id(1)
    start = split * KEYS
    blocks = tl.cdiv(end, KEYS) if parts is None else tl.cdiv(end - start, SPLITS * KEYS)
    peak, total, mixed = _nothing(ROWS, WIDTH)
    all_peak, all_total, all_mixed = _nothing(ROWS, WIDTH)
    for _ in range(blocks):
        at = start + tl.arange(0, KEYS)
        present = tl.minimum(at, end - 1)  # reading the last key again is cheaper than a mask
        if slots is None:
            line = first_key + present * step
        else:
            line = tl.load(slots + first_key.to(tl.int64) * slots_stride + present)
        stored = cache + (line.to(tl.int64) * GROUPS + group) * ROW_BYTES
        scores = tl.dot(own, _keys(stored, KEY[0], KEY[1], KEY[3], WIDTH))
        if KEY[0] == 4:
            scores *= _outer_scales(stored, KEY[2], KEY[4])
        scores = tl.where(at[None, :] <= position, scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - higher), tl.exp2(peak - higher)
        total = product_to_add(total, decay) + sum_by_halves(weights)
        if VALUE[0] == 4:
            weights *= _outer_scales(stored, VALUE[2], VALUE[4])
        values = _values(stored, VALUE[0], VALUE[1], VALUE[3], WIDTH)
        mixed = tl.dot(_dealt(weights.to(own.dtype), 4, 2), values, mixed * decay)
        peak = higher
        start += SPLITS * KEYS
        if parts is None:
            finished = start >= end
            split += finished.to(tl.int32)
            start = tl.where(finished, split * KEYS, start)
            if finished:
                all_peak, all_total, all_mixed = _merged(all_peak, all_total, all_mixed, peak, total, mixed)
                peak, total, mixed = _nothing(ROWS, WIDTH)

    if parts is not None:
        part = parts + (head * SPLITS + split) * (WIDTH + 4)
        tl.store(part + column, _dealt(mixed, WIDTH // 8, 1), wanted)
        tl.store(part + WIDTH, peak, wanted)
        tl.store(part + WIDTH + 1, total, wanted)
    else:
        tl.store(out + head * WIDTH + column, _dealt(_divided(all_mixed, all_total), WIDTH // 8, 1), wanted)


@triton.jit
def _dealt(x: tl.tensor, PILES: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Cuts each row into piles, and takes a run of entries from each in turn."""
    piles = x.reshape(x.shape[0], PILES, x.shape[1] // (PILES * RUN), RUN)
    return piles.permute(0, 2, 1, 3).reshape(x.shape)


@triton.jit
def _keys(
    stored: tl.tensor, BITS: tl.constexpr, CODES: tl.constexpr, SCALES: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """[WIDTH, keys]. A thread takes a quarter of a key."""
    scales = None if BITS == 16 else _scales(stored, BITS, SCALES, WIDTH) * 0x10001
    pairs = _products(_words(stored, BITS, CODES, WIDTH), scales, BITS)
    # The cast comes last. Triton 3.6 would move a last reshape into shared memory, and then fail.
    return _dealt(_halves(pairs).reshape(stored.shape[0], WIDTH), 4, 8).T.to(tl.bfloat16, bitcast=True)


@triton.jit
def _values(
    stored: tl.tensor, BITS: tl.constexpr, CODES: tl.constexpr, SCALES: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """[32 keys, WIDTH]. A thread takes an eighth of eight values, and each pair comes from two of them."""
    even, odd = _by_turns(_words(stored, BITS, CODES, WIDTH))
    low = minifloat.pick_bytes(even, odd, tl.full(even.shape, 0x5410, tl.uint32))
    high = minifloat.pick_bytes(even, odd, tl.full(even.shape, 0x7632, tl.uint32))
    scales = None
    if BITS < 16:
        even, odd = _by_turns(_scales(stored, BITS, SCALES, WIDTH))
        scales = even + (odd << 16)
    pairs = _products(tl.join(low, high).reshape(16, 2 * low.shape[1]), scales, BITS).reshape(16, WIDTH)
    halves = _halves(_dealt(pairs, 8, 1)).reshape(4, 4, WIDTH, 2).permute(1, 0, 3, 2)
    return halves.reshape(32, WIDTH).to(tl.bfloat16, bitcast=True)


@triton.jit
def _products(words: tl.tensor, scales: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Pairs, from the two halves of each word and of its scales. NVFP4's are divided by `PAIR_GAIN`."""
    if BITS == 4:
        codes, factor = minifloat.e2m1_all_apart(words), _for_each(words, minifloat.two_scales(scales))
        four = [minifloat.multiply_pairs(pair, factor) for pair in codes]
        words = tl.join(tl.join(four[0], four[2]), tl.join(four[1], four[3]))
    elif BITS == 8:
        bits = scales << 7  # but 2^-127 is subnormal
        factor = _for_each(words, tl.maximum(bits & 0xFFFF, 0x40) + tl.maximum(bits & 0xFFFF0000, 0x400000))
        first = minifloat.multiply_pairs(minifloat.e4m3_pair(words, 0, 2), factor)
        words = tl.join(first, minifloat.multiply_pairs(minifloat.e4m3_pair(words, 1, 3), factor))
    return words


@triton.jit
def _words(stored: tl.tensor, BITS: tl.constexpr, CODES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    first = (stored + CODES).to(tl.pointer_type(tl.uint32))
    return tl.load(first[:, None] + tl.arange(0, WIDTH * BITS // 32)[None, :])


@triton.jit
def _scales(stored: tl.tensor, BITS: tl.constexpr, SCALES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    block = tl.arange(0, WIDTH // (16 if BITS == 4 else 32))
    return tl.load(stored[:, None] + SCALES + block[None, :]).to(tl.uint32)


@triton.jit
def _outer_scales(stored: tl.tensor, AMAX: tl.constexpr, CEILING: tl.constexpr) -> tl.tensor:
    amax = tl.load((stored + AMAX).to(tl.pointer_type(tl.float32)))
    return (amax * (minifloat.PAIR_GAIN / CEILING))[None, :]


@triton.jit
def _for_each(words: tl.tensor, of_blocks: tl.tensor) -> tl.tensor:
    each: tl.constexpr = words.shape[1] // of_blocks.shape[1]
    return of_blocks[:, :, None].broadcast_to(words.shape[0], of_blocks.shape[1], each).reshape(words.shape)


@triton.jit
def _by_turns(x: tl.tensor) -> tl.tuple:
    """The even rows, and the odd ones."""
    return x.reshape(x.shape[0] // 2, 2, x.shape[1]).permute(0, 2, 1).split()


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
