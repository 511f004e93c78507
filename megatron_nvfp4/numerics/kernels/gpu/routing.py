"""Takes tokens to their sorted rows and back, in one launch each way."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense

_COLUMNS = 512


def copy_to_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Reads each token once, where a gather would read it for each of its experts."""
    out = x.new_empty(rows.numel(), x.shape[1])
    _copy_to_rows[len(rows), triton.cdiv(x.shape[1], _COLUMNS)](
        dense(x), rows, out, x.shape[1], rows.shape[1], _COLUMNS, num_warps=2, launch_pdl=starts_early(x)
    )
    return out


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


@triton.jit
def _copy_to_rows(
    x: tl.tensor, rows: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, TOP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(x + token * WIDTH + column, column < WIDTH)
    for choice in tl.static_range(TOP):
        row = tl.load(rows + token * TOP + choice).to(tl.int64)
        tl.store(out + row * WIDTH + column, values, (row >= 0) & (column < WIDTH))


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
