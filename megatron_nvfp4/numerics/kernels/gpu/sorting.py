"""Sorts tokens' choices by expert. The same launch cuts them into tiles, and can quantize the tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.formats import NVFP4
from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense
from megatron_nvfp4.numerics.kernels.gpu.nvfp4 import quantize_tile
from megatron_nvfp4.numerics.kernels.gpu.quantize import nvfp4_programs, nvfp4_settings

# A program places one expert's choices within a span, a step at a time. Several spans are tallied first.
SPAN, _STEP = 2048, 512


class Sorted(NamedTuple):
    counts: Tensor
    tokens: Tensor
    probs: Tensor
    rows: Tensor
    """These four are the results of `operators.sort_by_expert`."""
    tiles: Tensor
    """As from `tile_table`, without the number in use, and with unused lines among the others."""
    products: Tensor | None
    amax: Tensor | None
    """Of the quantized tokens, in their own order."""


def sort_by_expert(chosen: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return sort_into_tiles(chosen, probs, experts, 2**30)[:4]


def sort_into_tiles(
    chosen: Tensor, probs: Tensor, experts: int, tile_rows: int, quantized: tuple[Tensor, NVFP4] | None = None
) -> Sorted:
    """`quantized` has the tokens, and a format with a scale for each."""
    chosen, size = dense(chosen), chosen.numel()
    spans, lines = max(1, -(-size // SPAN)), min(size, experts + size // tile_rows)
    counts, tokens, rows, tiles = (
        chosen.new_empty(shape, dtype=torch.int32) for shape in (experts + 1, size, chosen.shape, (lines, 4))
    )
    row_probs, programs = probs.new_empty(size), (experts + 1) * spans
    tallies = x = products = amax = settings = None
    if spans > 1:
        tallies = counts.new_empty(experts + 2, spans)
        _tally[(spans,)](chosen, tallies, size, experts, SPAN, num_warps=16, launch_pdl=starts_early(rows))
    if quantized:
        x, fmt = dense(quantized[0]), quantized[1]
        products, amax = x.new_empty(x.shape), x.new_empty(len(x), dtype=torch.float32)
        settings = nvfp4_settings(x.shape[1] // fmt.block_size, fmt, True)
        programs += nvfp4_programs(len(x), settings)
    _sort_by_expert[(programs,)](
        chosen, dense(probs), tallies, counts, tokens, row_probs, rows, tiles, size, spans, tile_rows, lines,
        x, products, amax, settings, experts, chosen.shape[1], SPAN, _STEP,
        num_warps=settings[1] // 32 if settings else 4, enable_fp_fusion=False, launch_pdl=starts_early(rows),
    )  # fmt: skip
    return Sorted(counts, tokens, row_probs, rows, tiles, products, amax)


@triton.jit(do_not_specialize=["size"])
def _tally(
    chosen: tl.tensor, tallies: tl.tensor, size: tl.tensor, EXPERTS: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """For each key and span, the choices that have a lower key."""
    await_inputs()
    key = tl.arange(0, triton.next_power_of_2(EXPERTS + 2))
    keys = _keys(chosen, tl.program_id(0) * SPAN + tl.arange(0, SPAN), size, EXPERTS)
    counts = tl.histogram(keys, key.shape[0])
    lower = tl.cumsum(counts, 0) - counts
    tl.store(tallies + key * tl.num_programs(0) + tl.program_id(0), lower, key < EXPERTS + 2)


@triton.jit(do_not_specialize=["size", "spans", "tile_rows", "lines"])
def _sort_by_expert(
    chosen: tl.tensor, probs: tl.tensor, tallies: tl.tensor, counts: tl.tensor, tokens: tl.tensor,
    row_probs: tl.tensor, rows: tl.tensor, tiles: tl.tensor, size: tl.tensor, spans: tl.tensor,
    tile_rows: tl.tensor, lines: tl.tensor, x: tl.tensor, products: tl.tensor, amax: tl.tensor,
    SETTINGS: tl.constexpr, EXPERTS: tl.constexpr, TOP: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs sort, and any others quantize."""
    await_inputs()
    expert, span = tl.program_id(0) % (EXPERTS + 1), tl.program_id(0) // (EXPERTS + 1)
    if span < spans:
        first, end = _first_rows(chosen, tallies, expert, span, spans, size, EXPERTS, STEP)
        for start in range(span * SPAN, tl.minimum(span * SPAN + SPAN, size), STEP):
            at = start + tl.arange(0, STEP)
            own, prob = _keys(chosen, at, size, EXPERTS) == expert, tl.load(probs + at, at < size)
            row = end + tl.cumsum(own.to(tl.int32), 0) - 1
            tl.store(tokens + row, at // TOP, own)
            tl.store(row_probs + row, prob, own)
            tl.store(rows + at, tl.where(expert < EXPERTS, row, -1), own)
            end += tl.sum(own.to(tl.int32))
        if span == spans - 1:
            tl.store(counts + expert, end - first)
            _write_tiles(tiles, lines, tile_rows, expert, first, end, expert < EXPERTS)
    elif x is not None:
        quantize_tile(
            tl.program_id(0) - (EXPERTS + 1) * spans, 0, x, None, None, None, products, size // TOP, amax, 0,
            SETTINGS[0], SETTINGS[1], SETTINGS[2], SETTINGS[3], SETTINGS[4], SETTINGS[5],
        )  # fmt: skip


@triton.jit
def _first_rows(
    chosen: tl.tensor, tallies: tl.tensor, expert: tl.tensor, span: tl.tensor, spans: tl.tensor,
    size: tl.tensor, EXPERTS: tl.constexpr, STEP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Of the expert, and of its choices in this span."""
    if tallies is None:
        lower = tl.zeros((STEP,), tl.int32)
        for start in range(0, size, STEP):
            lower += (_keys(chosen, start + tl.arange(0, STEP), size, EXPERTS) < expert).to(tl.int32)
        first = tl.sum(lower)
        own = first
    else:
        first, own = 0, 0
        for start in range(0, spans, 128):
            other = start + tl.arange(0, 128)
            tally = tallies + expert * spans + other
            first += tl.sum(tl.load(tally, other < spans, 0))
            # The next key's tally has this expert's choices too.
            own += tl.sum(tl.load(tally + tl.where(other < span, spans, 0), other < spans, 0))
    return first, own


@triton.jit
def _write_tiles(
    tiles: tl.tensor, lines: tl.tensor, tile_rows: tl.tensor, expert: tl.tensor, first: tl.tensor,
    end: tl.tensor, is_here: tl.tensor,
) -> None:  # fmt: skip
    """An expert's lines begin after as many as the rows before it can need, so no other's count is asked."""
    low = tl.minimum(first, expert + first // tile_rows)
    high = tl.minimum(tl.minimum(end, expert + 1 + end // tile_rows), lines)
    for start in range(low, high, 32):
        line, field = start + tl.arange(0, 32)[:, None], tl.arange(0, 4)[None, :]
        row = tl.where(field == 1, first + (line - low) * tile_rows, tl.where(is_here, end, 0))
        tl.store(tiles + 4 * line + field, tl.where(field == 0, expert, row), line < high)


@triton.jit
def _keys(chosen: tl.tensor, at: tl.tensor, size: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Other ranks' choices come after all experts, and places past the end after those."""
    expert = tl.load(chosen + at, at < size, 0)
    key = tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS).to(tl.int32)
    return tl.where(at < size, key, EXPERTS + 1)
