"""Cuts each expert's rows into tiles on the device, so that the host never reads the counts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early


class Tiling(NamedTuple):
    """One program's share of a product's output, and how much of the sum it loads at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def tile_table(counts: Tensor, experts: int, rows: int, tile_rows: int) -> Tensor:
    """A line for as many tiles as there can be: expert, first row, the expert's end, tiles in use.

    On a line that is not in use, the first row is not below the end. Rows past `experts` get no tile.
    """
    busy = min(rows, len(counts))
    table = counts.new_empty(busy + (rows - busy) // tile_rows, 4, dtype=torch.int32)
    # Only debug builds keep their assertions.
    _tile_table[(len(table),)](
        counts, table, experts, rows, len(counts), tile_rows, 1 << (len(counts) - 1).bit_length(),
        num_warps=1, debug=True, sanitize_overflow=False, launch_pdl=starts_early(table),
    )  # fmt: skip
    return table


@triton.jit(
    do_not_specialize=["experts", "rows", "entries", "tile_rows"], do_not_specialize_on_alignment=["counts"]
)
def _tile_table(
    counts: tl.tensor, table: tl.tensor, experts: tl.tensor, rows: tl.tensor,
    entries: tl.tensor, tile_rows: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    expert = tl.arange(0, LANES)
    sizes = tl.load(counts + expert, expert < entries, 0).to(tl.int32)
    tl.device_assert(
        (tl.sum(sizes) == rows) & (sizes >= 0), "The experts' row counts must add up to the input's."
    )
    sizes = tl.where(expert < experts, sizes, 0)
    tile = tl.program_id(0)
    tiles = (sizes + (tile_rows - 1)) // tile_rows
    ends = tl.cumsum(tiles, 0)
    before = ends <= tile
    line = table + 4 * tile
    tl.store(line, tl.sum(before.to(tl.int32)))
    tl.store(line + 1, tile * tile_rows + tl.sum(tl.where(before, sizes - tiles * tile_rows, 0)))
    tl.store(line + 2, tl.sum(tl.where(ends - tiles <= tile, sizes, 0)))
    tl.store(line + 3, tl.sum(tiles))
