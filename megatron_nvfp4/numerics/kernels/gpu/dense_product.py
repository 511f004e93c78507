"""x·Wᵀ for one matrix. Every tiling adds the terms from first to last, so all give the same bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.hardware import hardware
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense
from megatron_nvfp4.numerics.kernels.gpu.tiles import Tiling

_THIN, _SQUARE = Tiling(64, 32, 128, warps=4, stages=4), Tiling(64, 128, 64, warps=4, stages=4)
_HOPPER = Tiling(128, 256, 64, warps=8, stages=4)
# So many tiles of rows share each column of weights while it is in the cache.
_BAND = tl.constexpr(16)


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    (rows, length), width = x.shape, len(weight)
    out = x.new_empty(rows, width, dtype=dtype)
    tiling = choose_tiling(rows, width, x.device)
    _dense_product[(_tiles(rows, width, tiling),)](
        dense(x), dense(weight), optional_dense(bias), out, rows, width, length,
        tiling.rows, tiling.columns, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def choose_tiling(rows: int, width: int, device: torch.device) -> Tiling:
    """The largest that keeps the multiprocessors busy."""
    major, multiprocessors = hardware(device)
    larger = (_HOPPER, _SQUARE) if major == 9 and rows > _SQUARE.rows else (_SQUARE,)
    fitting = (t for t in larger if t.columns <= width and _tiles(rows, width, t) >= 0.9 * multiprocessors)
    return next(fitting, _THIN)


def _tiles(rows: int, width: int, tiling: Tiling) -> int:
    return -(-rows // tiling.rows) * -(-width // tiling.columns)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["bias"])
def _dense_product(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor,
    width: tl.tensor, LENGTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    top, inside = tl.program_id(0) // (_BAND * across) * _BAND, tl.program_id(0) % (_BAND * across)
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, _BAND)
    row = (top + inside % height) * ROWS + tl.arange(0, ROWS)[:, None]
    column = inside // height * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depth = tl.arange(0, DEPTH)
    # Lines past an edge repeat the last one, and are never stored.
    left = x + tl.minimum(row, rows - 1).to(tl.int64) * LENGTH + depth[None, :]
    right = weight + tl.minimum(column, width - 1).to(tl.int64) * LENGTH + depth[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, LENGTH, DEPTH):
        wanted = (start + depth < LENGTH) | (LENGTH % DEPTH == 0)
        a, b = tl.load(left + start, wanted[None, :], 0.0), tl.load(right + start, wanted[:, None], 0.0)
        total = tl.dot(a, b, total)
    if bias is not None:
        total += tl.load(bias + column, column < width).to(tl.float32)
    tl.store(out + row.to(tl.int64) * width + column, total, (row < rows) & (column < width))
