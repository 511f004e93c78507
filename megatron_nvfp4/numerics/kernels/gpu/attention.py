"""Causal attention in which a query's result depends on its own sequence's earlier tokens alone.

Keys come in blocks counted from the sequence's first token, and the blocks are dealt out to a fixed number
of splits. Each split adds its blocks in order, and then the splits are merged in order. A block that lies
wholly after a query changes nothing for it. So training, prefill and decoding give the same bits, whether
one program takes all splits or, to fill the GPU, each has its own.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, hardware, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, whole_heads
from megatron_nvfp4.numerics.kernels.gpu.sums import product_to_add, sum_by_halves


class _Shape(NamedTuple):
    keys: int
    splits: int
    """These two are part of the arithmetic."""
    rows: int
    columns: int
    stages: int


_SPLITS = 8
# Below every score. Unlike -inf, it can be subtracted from itself.
_NO_PEAK = tl.constexpr(-1e30)


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, slots: Tensor | None,
    step: int, most_queries: int, scale: float,
) -> Tensor:  # fmt: skip
    (rows, heads, width), (_, groups, value_width) = query.shape, value.shape
    major, multiprocessors = hardware(query.device)
    shape = _shape(width, value_width, major)
    decodes = most_queries == 1 and len(spans) == rows and step == 1
    out = (query.new_empty if decodes else query.new_zeros)(rows, heads, value_width)
    tiles = triton.cdiv(most_queries * (heads // groups), shape.rows)
    programs, parts = tiles * groups * len(spans), None
    if decodes and shape.splits > 1 and programs <= multiprocessors:
        parts = query.new_empty(rows * heads, shape.splits, shape.columns + 4, dtype=torch.float32)
    key, value = whole_heads(key), whole_heads(value)
    main = _padded(width) if width <= 256 else _padded(width + 1) // 2
    grid = programs, 1 if parts is None else shape.splits, triton.cdiv(value_width, shape.columns)
    _attend[grid](
        dense(query), key, value, out, parts, dense(spans), slots,
        0 if slots is None else slots.stride(0), step, tiles, scale * math.log2(math.e),
        key.stride()[:2], value.stride()[:2], heads // groups, groups, width, value_width, main,
        _padded(width - main) if width > main else 0, shape.columns, shape.rows, shape.keys, shape.splits,
        num_warps=4, num_stages=shape.stages, enable_fp_fusion=False, launch_pdl=starts_early(out),
    )  # fmt: skip
    if parts is not None:
        _merge_splits[(rows * heads,)](
            parts, out, value_width, shape.columns, shape.splits,
            num_warps=1, enable_fp_fusion=False, launch_pdl=starts_early(out),
        )  # fmt: skip
    return out


def _shape(width: int, value_width: int, major: int) -> _Shape:
    columns = _padded(value_width)
    if max(width, columns) <= 128:
        return _Shape(64, _SPLITS, 64, columns, 3 if width <= 64 else 2)
    # Latent attention's heads are so wide that no registers are left for merging splits.
    return _Shape(32, 1, *((64, min(columns, 256), 2) if major in (9, 10) else (16, min(columns, 256), 1)))


def _padded(width: int) -> int:
    return max(16, triton.next_power_of_2(width))


@triton.jit(do_not_specialize=["slots_stride", "step", "tiles"], do_not_specialize_on_alignment=["slots"])
def _attend(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, parts: tl.tensor, spans: tl.tensor,
    slots: tl.tensor, slots_stride: tl.tensor, step: tl.tensor, tiles: tl.tensor, scale: tl.tensor,
    KEY_STRIDES: tl.constexpr, VALUE_STRIDES: tl.constexpr, SHARING: tl.constexpr, GROUPS: tl.constexpr,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are the `SHARING` heads of one group, for consecutive tokens. Long tiles start first.

    A key is read as `MAIN` and `REST` columns, both powers of two. With `parts`, this takes one split.
    """
    await_inputs()
    tile, group, first_query, queries, first_key, keys = _own_tile(spans, tiles, GROUPS)
    if tile * ROWS >= queries * SHARING:
        return
    head, wanted, position, end = _rows(tile, group, first_query, queries, keys, step, SHARING, GROUPS, ROWS)
    own = _columns(query + head * WIDTH, wanted, 0, MAIN, WIDTH)
    if REST:
        own_rest = _columns(query + head * WIDTH, wanted, MAIN, REST, WIDTH)
    key, value = key + group.to(tl.int64) * KEY_STRIDES[1], value + group.to(tl.int64) * VALUE_STRIDES[1]
    left = 0 if VALUE_WIDTH <= COLUMNS else tl.program_id(2) * COLUMNS

    split = tl.program_id(1)
    start = split * KEYS
    blocks = tl.cdiv(end, KEYS) if parts is None else tl.cdiv(end - start, SPLITS * KEYS)
    peak, total, mixed = _nothing(ROWS, COLUMNS)
    all_peak, all_total, all_mixed = _nothing(ROWS, COLUMNS)
    for _ in range(blocks):
        at = start + tl.arange(0, KEYS)
        if slots is None:
            line = first_key + at * step
        else:
            line = tl.load(slots + first_key.to(tl.int64) * slots_stride + at, at < end, 0)
        line, present = line[:, None].to(tl.int64), at[:, None] < end
        scores = tl.dot(own, _columns(key + line * KEY_STRIDES[0], present, 0, MAIN, WIDTH).T)
        if REST:
            scores = tl.dot(
                own_rest, _columns(key + line * KEY_STRIDES[0], present, MAIN, REST, WIDTH).T, scores
            )
        scores = tl.where(at[None, :] <= position, scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - higher), tl.exp2(peak - higher)
        total = total * decay + sum_by_halves(weights)
        values = _columns(value + line * VALUE_STRIDES[0], present, left, COLUMNS, VALUE_WIDTH)
        mixed = tl.dot(weights.to(own.dtype), values, mixed * decay)
        peak = higher
        start += SPLITS * KEYS
        if parts is None and SPLITS > 1:
            finished = start >= end
            split += finished.to(tl.int32)
            start = tl.where(finished, split * KEYS, start)
            if finished:
                all_peak, all_total, all_mixed = _merged(all_peak, all_total, all_mixed, peak, total, mixed)
                peak, total, mixed = _nothing(ROWS, COLUMNS)

    column = tl.arange(0, COLUMNS)[None, :]
    if parts is not None:
        part = parts + (head * SPLITS + split) * (COLUMNS + 4)
        tl.store(part + column, mixed, wanted)
        tl.store(part + COLUMNS, peak, wanted)
        tl.store(part + COLUMNS + 1, total, wanted)
    else:
        result = _divided(all_mixed, all_total) if SPLITS > 1 else _divided(mixed, total)
        tl.store(out + head * VALUE_WIDTH + left + column, result, wanted & (left + column < VALUE_WIDTH))


@triton.jit
def _own_tile(spans: tl.tensor, tiles: tl.tensor, GROUPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tile and group, and its sequence's span."""
    tile, group = tiles - 1 - tl.program_id(0) % tiles, tl.program_id(0) // tiles % GROUPS
    span = spans + 4 * (tl.program_id(0) // (tiles * GROUPS))
    first_query, queries = tl.load(span), tl.load(span + 1)
    first_key, keys = tl.load(span + 2), tl.load(span + 3)
    return tile, group, first_query, queries, first_key, keys


@triton.jit
def _rows(
    tile: tl.tensor, group: tl.tensor, first_query: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    step: tl.tensor, SHARING: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each row's head among all queries, whether it exists, and its position; and the end of their keys."""
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    token = row // SHARING
    head = (first_query + token * step).to(tl.int64) * (GROUPS * SHARING) + group * SHARING + row % SHARING
    wanted, position = token < queries, keys - queries + token
    end = tl.minimum(keys - queries + (tile * ROWS + ROWS - 1) // SHARING + 1, keys)
    return head, wanted, position, end


@triton.jit
def _merge_splits(
    parts: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    await_inputs()
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    peak, total, mixed = _nothing(1, COLUMNS)
    for split in tl.static_range(SPLITS):
        part = parts + (head * SPLITS + split) * (COLUMNS + 4)
        own = tl.load(part + COLUMNS), tl.load(part + COLUMNS + 1), tl.load(part + column)
        peak, total, mixed = _merged(peak, total, mixed, own[0], own[1], own[2])
    tl.store(out + head * WIDTH + column, _divided(mixed, total), column < WIDTH)


@triton.jit
def _columns(
    lines: tl.tensor, present: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    column = first + tl.arange(0, COUNT)[None, :]
    return tl.load(lines + column, present & ((column < WIDTH) | (WIDTH % COUNT == 0)), 0.0)


@triton.jit
def _nothing(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.full((ROWS, 1), _NO_PEAK, tl.float32)
    return peak, tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def _merged(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    other_peak: tl.tensor, other_total: tl.tensor, other_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    higher = tl.maximum(peak, other_peak)
    decay, other_decay = tl.exp2(peak - higher), tl.exp2(other_peak - higher)
    total = product_to_add(total, decay) + product_to_add(other_total, other_decay)
    return higher, total, product_to_add(mixed, decay) + product_to_add(other_mixed, other_decay)


@triton.jit
def _divided(mixed: tl.tensor, total: tl.tensor) -> tl.tensor:
    return mixed * tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total)
