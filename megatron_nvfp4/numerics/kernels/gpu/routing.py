"""Takes tokens to their experts and back, in one launch each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense

_CHOICES_A_STEP = 2048
_COLUMNS = 512


def sort_by_expert(chosen: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    size = chosen.numel()
    counts, tokens, rows = (
        chosen.new_empty(shape, dtype=torch.int32) for shape in (experts + 1, size, chosen.shape)
    )
    row_probs = probs.new_empty(size)
    _sort_by_expert[(experts + 1,)](
        dense(chosen), dense(probs), counts, tokens, row_probs, rows, size,
        experts, chosen.shape[1], _CHOICES_A_STEP, num_warps=8, launch_pdl=starts_early(rows),
    )  # fmt: skip
    return counts, tokens, row_probs, rows


def add_rows(x: Tensor, rows: Tensor) -> Tensor:
    out = x.new_empty(len(rows), x.shape[1])
    grid = len(rows), triton.cdiv(x.shape[1], _COLUMNS)
    _add_rows[grid](
        dense(x),
        dense(rows),
        out,
        x.shape[1],
        rows.shape[1],
        _COLUMNS,
        num_warps=2,
        launch_pdl=starts_early(x),
    )
    return out


@triton.jit(do_not_specialize=["size"])
def _sort_by_expert(
    chosen: tl.tensor, probs: tl.tensor, counts: tl.tensor, tokens: tl.tensor, row_probs: tl.tensor,
    rows: tl.tensor, size: tl.tensor, EXPERTS: tl.constexpr, TOP: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each expert reads all choices twice: to find its first row, then to place its own."""
    await_inputs()
    expert = tl.program_id(0)
    earlier = tl.zeros((STEP,), tl.int32)
    for start in range(0, size, STEP):
        earlier += (_keys(chosen, start + tl.arange(0, STEP), size, EXPERTS) < expert).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, size, STEP):
        at = start + tl.arange(0, STEP)
        own = _keys(chosen, at, size, EXPERTS) == expert
        row = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(tokens + row, at // TOP, own)
        tl.store(row_probs + row, tl.load(probs + at, own), own)
        tl.store(rows + at, tl.where(expert < EXPERTS, row, -1), own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, end - first)


@triton.jit
def _keys(chosen: tl.tensor, at: tl.tensor, size: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    expert = tl.load(chosen + at, at < size, 0)
    return tl.where(at < size, tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS), EXPERTS + 1)


@triton.jit
def _add_rows(
    x: tl.tensor, rows: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, TOP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    choice = tl.arange(0, triton.next_power_of_2(TOP))
    own = tl.load(rows + token * TOP + choice, choice < TOP, -1)
    none: tl.constexpr = 2**31 - 1
    total, row = tl.zeros((COLUMNS,), tl.float32), -1
    for _ in tl.static_range(TOP):
        row = tl.min(tl.where(own > row, own, none))
        values = tl.load(x + row.to(tl.int64) * WIDTH + column, (row < none) & (column < WIDTH), 0.0)
        total += values.to(tl.float32)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
