"""x·Wᵀ for one matrix, or one for each head. Every tiling adds the terms from first to last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, hardware, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense, whole_heads
from megatron_nvfp4.numerics.kernels.gpu.tiles import Tiling

_THIN, _SQUARE = Tiling(64, 32, 128, warps=4, stages=4), Tiling(64, 128, 64, warps=4, stages=4)
_HOPPER = Tiling(128, 256, 64, warps=8, stages=4)
# Hopper's, for products so small that their time is that of one program's pass over the inputs.
_ONE_WAVE = (
    Tiling(16, 64, 128, warps=4, stages=5),
    Tiling(32, 64, 256, warps=4, stages=4),
    Tiling(64, 64, 128, warps=4, stages=6),
    Tiling(128, 64, 128, warps=8, stages=4),
    Tiling(128, 128, 64, warps=8, stages=6),
)
# So many tiles of rows share each column of weights while it is in the cache.
_BAND = tl.constexpr(16)


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=dtype)
    _launch(dense(x)[:, None], dense(weight)[None], bias, out)
    return out


def head_product(x: Tensor, weights: Tensor) -> Tensor:
    out = x.new_empty(*x.shape[:2], weights.shape[1])
    _launch(whole_heads(x), weights, None, out)
    return out


def _launch(x: Tensor, weights: Tensor, bias: Tensor | None, out: Tensor) -> None:
    (rows, heads, length), width = x.shape, weights.shape[1]
    tiling = choose_tiling(rows, width, heads, x.device)
    _dense_product[_tiles(rows, width, tiling), heads](
        x, weights, optional_dense(bias), out, rows, width, x.stride()[:2], weights.stride(), heads, length,
        tiling.rows, tiling.columns, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=False, launch_pdl=starts_early(x),
    )  # fmt: skip


def choose_tiling(rows: int, width: int, heads: int, device: torch.device) -> Tiling:
    major, multiprocessors = hardware(device)
    if major != 9:
        return _SQUARE if heads * _tiles(rows, width, _SQUARE) >= 0.9 * multiprocessors else _THIN
    filled = (tiling for tiling in _ONE_WAVE if tiling.rows < 2 * max(rows, 16))
    at_once = (tiling for tiling in filled if heads * _tiles(rows, width, tiling) <= multiprocessors)
    return next(at_once, _HOPPER if rows > _SQUARE.rows and width > _SQUARE.columns else _SQUARE)


def _tiles(rows: int, width: int, tiling: Tiling) -> int:
    return -(-rows // tiling.rows) * -(-width // tiling.columns)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["bias"])
def _dense_product(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor, width: tl.tensor,
    X_STRIDES: tl.constexpr, WEIGHT_STRIDES: tl.constexpr, HEADS: tl.constexpr, LENGTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """With few rows it computes W·xᵀ, since the tensor cores take 64 rows on the left."""
    await_inputs()
    across, head = tl.cdiv(width, COLUMNS), tl.program_id(1).to(tl.int64)
    top, inside = tl.program_id(0) // (_BAND * across) * _BAND, tl.program_id(0) % (_BAND * across)
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, _BAND)
    row = (top + inside % height) * ROWS + tl.arange(0, ROWS)
    column = inside // height * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)[None, :]
    left = x + head * X_STRIDES[1] + row[:, None].to(tl.int64) * X_STRIDES[0] + depth
    right = weight + head * WEIGHT_STRIDES[0] + column[:, None].to(tl.int64) * WEIGHT_STRIDES[1]
    turned: tl.constexpr = ROWS < 64
    total = tl.zeros((COLUMNS, ROWS) if turned else (ROWS, COLUMNS), tl.float32)
    for start in range(0, LENGTH, DEPTH):
        wanted = (start + depth < LENGTH) | (LENGTH % DEPTH == 0)
        a = tl.load(left + start, wanted & (row[:, None] < rows), 0.0)
        b = tl.load(right + (start + depth) * WEIGHT_STRIDES[2], wanted & (column[:, None] < width), 0.0)
        total = tl.dot(b, a.T, total) if turned else tl.dot(a, b.T, total)
    result, row, column = total.T if turned else total, row[:, None], column[None, :]
    if bias is not None:
        result += tl.load(bias + column, column < width).to(tl.float32)
    tl.store(
        out + (row.to(tl.int64) * HEADS + head) * width + column, result, (row < rows) & (column < width)
    )
