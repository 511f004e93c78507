"""`attention`'s order of summation, over the bytes of a quantized cache.

The tensor cores get each code times its block scale, which BF16 holds exactly. A token's outer scale is
applied to its score and to its weight, so it costs one product for the token and none for each element.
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
from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, hardware, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense
from megatron_nvfp4.numerics.kernels.gpu.sums import product_to_add, sum_by_halves

_ROWS, _KEYS = 64, 64


def attend_packed(
    query: Tensor, rows: Tensor, key_format: Format | None, value_format: Format | None, spans: Tensor,
    slots: Tensor | None, step: int, most_queries: int, scale: float,
) -> Tensor:  # fmt: skip
    (count, heads, width), (_, groups, row_bytes) = query.shape, rows.shape
    key, value = CacheFormat(key_format, value_format).fields(width)
    decodes = most_queries == 1 and len(spans) == count and step == 1
    out = (query.new_empty if decodes else query.new_zeros)(query.shape)
    tiles = triton.cdiv(most_queries * (heads // groups), _ROWS)
    programs, parts = tiles * groups * len(spans), None
    if decodes and programs <= hardware(query.device)[1]:
        parts = query.new_empty(count * heads, _SPLITS, width + 4, dtype=torch.float32)
    _attend_packed[programs, 1 if parts is None else _SPLITS](
        dense(query), dense(rows), out, parts, dense(spans), slots,
        0 if slots is None else slots.stride(0), step, tiles, scale * math.log2(math.e),
        _described(key, key_format), _described(value, value_format), row_bytes, heads // groups, groups,
        width, _ROWS, _KEYS, _SPLITS,
        num_warps=4, num_stages=2, enable_fp_fusion=False, launch_pdl=starts_early(out),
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

    split = tl.program_id(1)
    start = split * KEYS
    blocks = tl.cdiv(end, KEYS) if parts is None else tl.cdiv(end - start, SPLITS * KEYS)
    peak, total, mixed = _nothing(ROWS, WIDTH)
    all_peak, all_total, all_mixed = _nothing(ROWS, WIDTH)
    for _ in range(blocks):
        at = start + tl.arange(0, KEYS)
        if slots is None:
            line = first_key + at * step
        else:
            line = tl.load(slots + first_key.to(tl.int64) * slots_stride + at, at < end, 0)
        stored, present = cache + (line.to(tl.int64) * GROUPS + group) * ROW_BYTES, at < end
        scores = tl.dot(own, _products(stored, present, KEY[0], KEY[1], KEY[3], WIDTH).T)
        if KEY[0] == 4:
            scores *= _outer_scales(stored, present, KEY[2], KEY[4])
        scores = tl.where(at[None, :] <= position, scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - higher), tl.exp2(peak - higher)
        total = product_to_add(total, decay) + sum_by_halves(weights)
        if VALUE[0] == 4:
            weights *= _outer_scales(stored, present, VALUE[2], VALUE[4])
        values = _products(stored, present, VALUE[0], VALUE[1], VALUE[3], WIDTH)
        mixed = tl.dot(weights.to(own.dtype), values, mixed * decay)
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
        tl.store(part + column, mixed, wanted)
        tl.store(part + WIDTH, peak, wanted)
        tl.store(part + WIDTH + 1, total, wanted)
    else:
        tl.store(out + head * WIDTH + column, _divided(all_mixed, all_total), wanted)


@triton.jit
def _products(
    stored: tl.tensor, present: tl.tensor, BITS: tl.constexpr, CODES: tl.constexpr, SCALES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """BF16 [tokens, WIDTH]. NVFP4's are divided by `PAIR_GAIN`."""
    index = tl.arange(0, WIDTH * BITS // 32)[None, :]
    words = tl.load((stored + CODES).to(tl.pointer_type(tl.uint32))[:, None] + index, present[:, None], 0)
    if BITS == 4:
        factor = minifloat.scale_pair(tl.load(stored[:, None] + SCALES + index // 2, present[:, None], 0))
        four: tl.tuple = ()
        for j in tl.static_range(4):
            codes = minifloat.e2m1_pair(words, tl.full(words.shape, j, tl.uint32))
            four += (minifloat.multiply_pairs(codes, factor),)
        pairs = tl.join(tl.join(four[0], four[2]), tl.join(four[1], four[3]))
    elif BITS == 8:
        exponent = tl.load(stored[:, None] + SCALES + index // 8, present[:, None], 0)
        factor = tl.maximum(exponent.to(tl.uint32) << 7, 0x40) * 0x10001  # 2^-127 is subnormal
        low = minifloat.e4m3_pair(words, tl.full(words.shape, 0, tl.uint32))
        high = minifloat.e4m3_pair(words, tl.full(words.shape, 1, tl.uint32))
        pairs = tl.join(minifloat.multiply_pairs(low, factor), minifloat.multiply_pairs(high, factor))
    else:
        pairs = words
    # The cast comes last. Triton 3.6 would move a last reshape into shared memory, and then fail.
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return halves.reshape(stored.shape[0], WIDTH).to(tl.bfloat16, bitcast=True)


@triton.jit
def _outer_scales(
    stored: tl.tensor, present: tl.tensor, AMAX: tl.constexpr, CEILING: tl.constexpr
) -> tl.tensor:
    amax = tl.load((stored + AMAX).to(tl.pointer_type(tl.float32)), present, 0.0)
    return (amax * (minifloat.PAIR_GAIN / CEILING))[None, :]
