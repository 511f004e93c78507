"""The norm, the rotary embedding and the router, each of which treats every row alike."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.memory import dense
from megatron_nvfp4.numerics.kernels.gpu.minifloat import bits_of
from megatron_nvfp4.numerics.kernels.gpu.sums import sum_by_neighbours

_TILE = 2048
_ROUTER_TILE = 128


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    grid, rows, columns = _tiling(len(x), x.shape[1], _TILE)
    _rms_norm[grid](
        dense(x), dense(weight), out, len(x), eps, x.shape[1], rows, columns, enable_fp_fusion=False
    )
    return out


def rotate(x: Tensor, table: Tensor, positions: Tensor, backwards: bool) -> Tensor:
    (tokens, heads, width), out = x.shape, x.new_empty(x.shape)
    grid, rows, columns = _tiling(tokens * heads, width // 2, _TILE // 2)
    _rotate[grid](
        dense(x), table, dense(positions), out, tokens * heads, -1.0 if backwards else 1.0,
        heads, width // 2, rows, columns, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def top_experts(logits: Tensor, count: int) -> Tensor:
    chosen = logits.new_empty(len(logits), count, dtype=torch.int64)
    grid, rows, columns = _tiling(len(logits), logits.shape[1], _ROUTER_TILE)
    _top_experts[grid](dense(logits), chosen, len(logits), logits.shape[1], count, rows, columns, num_warps=1)
    return chosen


def expert_probs(logits: Tensor, chosen: Tensor, among_chosen: bool) -> Tensor:
    probs = logits.new_empty(chosen.shape)
    grid, rows, columns = _tiling(len(logits), logits.shape[1], _ROUTER_TILE)
    _expert_probs[grid](
        dense(logits), dense(chosen), probs, len(logits), logits.shape[1], chosen.shape[1], among_chosen,
        rows, columns, num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return probs


def _tiling(rows: int, width: int, elements: int) -> tuple[tuple[int], int, int]:
    """The grid, and a program's rows and padded columns."""
    columns = 1 << (width - 1).bit_length()
    height = max(elements // columns, 1)
    return (-(-rows // height),), height, columns


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: tl.int64, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    size = tl.sqrt_rn(sum_by_neighbours(values * values) * (1 / WIDTH) + eps)
    normal = values * tl.div_rn(tl.full(size.shape, 1.0, tl.float32), size)
    gain = tl.load(weight + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, normal * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    x: tl.tensor, table: tl.tensor, positions: tl.tensor, out: tl.tensor, rows: tl.int64, sign: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < HALF), row * (2 * HALF) + column
    angle = table + tl.load(positions + row // HEADS, row < rows, 0) * (2 * HALF) + column
    cos, sin = tl.load(angle, inside).to(tl.float32), tl.load(angle + HALF, inside).to(tl.float32) * sign
    first, second = tl.load(x + at, inside).to(tl.float32), tl.load(x + at + HALF, inside).to(tl.float32)
    tl.store(out + at, _rounded(first * cos) - _rounded(second * sin), inside)
    tl.store(out + at + HALF, _rounded(second * cos) + _rounded(first * sin), inside)


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _top_experts(
    logits: tl.tensor, chosen: tl.tensor, rows: tl.int64,
    EXPERTS: tl.constexpr, TOP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    values = tl.load(logits + row * EXPERTS + expert, (row < rows) & (expert < EXPERTS), 0.0)
    # Integers in the order of the logits, with NaN first, and 0 for an expert that is out of the race.
    rank = tl.where(values < 0, bits_of(values) ^ 0xFFFFFFFF, bits_of(values) | 0x80000000)
    rank = tl.where(expert < EXPERTS, rank, 0)
    for choice in tl.static_range(TOP):
        best = tl.min(tl.where(rank == tl.max(rank, 1, keep_dims=True), expert, COLUMNS), 1, keep_dims=True)
        tl.store(chosen + row * TOP + choice, best, row < rows)
        rank = tl.where(expert == best, 0, rank)


@triton.jit(do_not_specialize=["rows"])
def _expert_probs(
    logits: tl.tensor, chosen: tl.tensor, probs: tl.tensor, rows: tl.int64, EXPERTS: tl.constexpr,
    TOP: tl.constexpr, AMONG_CHOSEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    counted = (row < rows) & (expert < EXPERTS)
    values = tl.load(logits + row * EXPERTS + expert, counted)
    if AMONG_CHOSEN:
        counted = tl.zeros((ROWS, COLUMNS), tl.int1)
        for index in tl.static_range(TOP):
            counted |= expert == tl.load(chosen + row * TOP + index, row < rows, 0)
    values = tl.where(counted, values, float("-inf"))
    peak = tl.max(values, 1, keep_dims=True)
    total = sum_by_neighbours(tl.exp(values - peak))
    choice = tl.arange(0, triton.next_power_of_2(TOP))[None, :]
    inside = (row < rows) & (choice < TOP)
    own = tl.load(logits + row * EXPERTS + tl.load(chosen + row * TOP + choice, inside, 0), inside)
    tl.store(probs + row * TOP + choice, tl.div_rn(tl.exp(own - peak), total.broadcast_to(own.shape)), inside)
