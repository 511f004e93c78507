"""Causal attention in which a query's result depends on its own sequence's earlier tokens alone.

Keys are taken in blocks counted from the sequence's first token, in order. A block that lies wholly
after a query changes nothing for it, so training, prefill and decoding give the same bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.memory import dense
from megatron_nvfp4.numerics.kernels.gpu.sums import sum_by_halves

# Part of the arithmetic, unlike the number of rows.
_KEYS = tl.constexpr(64)
_ROWS = 64


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, slots: Tensor | None,
    step: int, most_queries: int, scale: float,
) -> Tensor:  # fmt: skip
    (_, heads, width), groups = query.shape, key.shape[1]
    out = torch.zeros_like(query, memory_format=torch.contiguous_format)
    tiles = triton.cdiv(most_queries * (heads // groups), _ROWS)
    _attend[(tiles * groups * len(spans),)](
        dense(query), dense(key), dense(value), out, dense(spans), slots,
        0 if slots is None else slots.stride(0), step, tiles, scale * math.log2(math.e),
        heads // groups, groups, width, max(16, triton.next_power_of_2(width)), _ROWS,
        num_warps=4, num_stages=3 if width <= 64 else 2, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["slots_stride", "step", "tiles"], do_not_specialize_on_alignment=["slots"])
def _attend(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, spans: tl.tensor, slots: tl.tensor,
    slots_stride: tl.tensor, step: tl.tensor, tiles: tl.tensor, scale: tl.tensor,
    SHARING: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are the `SHARING` heads of one group, for consecutive tokens. Long tiles start first."""
    tile, group = tiles - 1 - tl.program_id(0) % tiles, tl.program_id(0) // tiles % GROUPS
    span = spans + 4 * (tl.program_id(0) // (tiles * GROUPS))
    first_query, queries, first_key, keys = (
        tl.load(span),
        tl.load(span + 1),
        tl.load(span + 2),
        tl.load(span + 3),
    )
    if tile * ROWS >= queries * SHARING:
        return
    row, column = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    token, filled = row // SHARING, (column < WIDTH) | (WIDTH == PADDED)
    head = (first_query + token * step).to(tl.int64) * (GROUPS * SHARING) + group * SHARING + row % SHARING
    own = tl.load(query + head * WIDTH + column, (token < queries) & filled, 0.0)
    position = keys - queries + token
    end = tl.minimum(keys - queries + (tile * ROWS + ROWS - 1) // SHARING + 1, keys)

    peak = tl.full((ROWS, 1), float("-inf"), tl.float32)
    total, mixed = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    for start in range(0, end, _KEYS):
        at = start + tl.arange(0, _KEYS)
        if slots is None:
            line = first_key + at * step
        else:
            line = tl.load(slots + first_key.to(tl.int64) * slots_stride + at, at < end, 0)
        offset = (line[:, None].to(tl.int64) * GROUPS + group) * WIDTH + column
        present = (at[:, None] < end) & filled
        scores = tl.dot(own, tl.load(key + offset, present, 0.0).T) * scale
        scores = tl.where(at[None, :] <= position, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - higher), tl.exp2(peak - higher)
        total = total * decay + sum_by_halves(weights)
        mixed = tl.dot(weights.to(own.dtype), tl.load(value + offset, present, 0.0), mixed * decay)
        peak = higher
    mixed *= tl.div_rn(tl.full((ROWS, 1), 1.0, tl.float32), total)
    tl.store(out + head * WIDTH + column, mixed, (token < queries) & filled)
