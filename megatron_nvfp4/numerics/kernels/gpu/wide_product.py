"""The grouped product of 16-bit or 32-bit operands: one persistent launch over all experts' tiles."""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_nvfp4.numerics.kernels.gpu.hardware import hardware
from megatron_nvfp4.numerics.kernels.gpu.memory import address_table, dense, locate, optional_dense
from megatron_nvfp4.numerics.kernels.gpu.outer_scales import apply_outer_scales
from megatron_nvfp4.numerics.kernels.gpu.tiles import Tiling, tile_table
from megatron_nvfp4.numerics.kernels.gpu.tilings import tilings


def choose_tiling(device: torch.device, *types: torch.dtype) -> Tiling:
    return Tiling(64, 64, 32, warps=4, stages=3) if torch.float32 in types else tilings(device)["wide"]


def wide_product(
    x: Tensor,
    weights: list[Tensor],
    counts: Tensor,
    bias: Tensor | None,
    transpose: bool,
    dtype: torch.dtype,
    x_amax: Tensor | None = None,
    weight_amax: Tensor | None = None,
    scale_settings: tuple[float, bool] = (1.0, False),
) -> Tensor:
    """`weights` holds a matrix for each expert, or one stack, of `x`'s type."""
    rows, width = x.shape[0], weights[0].shape[-2 if transpose else -1]
    if not rows:
        return x.new_empty(0, width, dtype=dtype)
    tiling = choose_tiling(x.device, x.dtype, dtype)
    experts = len(weights[0]) if weights[0].ndim == 3 else len(weights)
    x, out = whole_lines(x), x.new_empty(rows, width + -width % 8, dtype=dtype)
    weights, addresses = locate([whole_lines(w) for w in weights] if weights[0].shape[-1] % 8 else weights)
    block = [1, tiling.columns, tiling.depth] if transpose else [1, tiling.depth, tiling.columns]
    # A multiprocessor holds eight of these warps.
    _wide_product[(hardware(x.device)[1] * 8 // tiling.warps,)](
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]), *_describe(weights, addresses, block),
        create_ragged_descriptor(out, [tiling.rows, tiling.columns // 2]),
        tile_table(counts, experts, rows, tiling.rows), optional_dense(bias), optional_dense(x_amax),
        optional_dense(weight_amax), width, x.shape[1], transpose, *scale_settings,
        tiling.rows, tiling.columns, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=False,
    )  # fmt: skip
    return out if out.shape[1] == width else out[:, :width].contiguous()


def whole_lines(x: Tensor) -> Tensor:
    """The copy engine needs every row to start on a 16-byte boundary."""
    return dense(pad(x, (0, -x.shape[-1] % 8)) if x.shape[-1] % 8 else x)


def _describe(
    weights: list[Tensor], addresses: tuple[int, ...], block: list[int]
) -> tuple[TensorDescriptor, Tensor | None]:
    """One descriptor for all the experts, and each one's index in it unless they are a stack.

    Matrices that were allocated apart are slices of an imagined stack that starts at the lowest
    address and steps by a power of two that divides their distances. Only those slices are read.
    """
    origin = min(addresses)
    step = gcd(1 << 30, *(address - origin for address in addresses))
    slices = (max(addresses) - origin) // step + 1
    if len(weights) == 1 or slices >= 1 << 31:
        stack = weights[0] if len(weights) == 1 else torch.stack(weights)
        return TensorDescriptor.from_tensor(stack.view(-1, *stack.shape[-2:]), block), None
    lowest = weights[addresses.index(origin)]
    strides = [step // lowest.itemsize, lowest.shape[1], 1]
    slots = address_table(addresses, lowest, origin, step.bit_length() - 1)
    return TensorDescriptor(lowest, [slices, *lowest.shape], strides, block), slots


@triton.jit(do_not_specialize_on_alignment=["bias", "x_amax", "weight_amax"])
def _wide_product(
    x: tl.tensor, weights: tl.tensor, slots: tl.tensor, out: tl.tensor, tiles: tl.tensor,
    bias: tl.tensor, x_amax: tl.tensor, weight_amax: tl.tensor,
    WIDTH: tl.constexpr, LENGTH: tl.constexpr, TRANSPOSE: tl.constexpr, UNIT: tl.constexpr,
    PER_TOKEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    # A second counter for the epilogue lets the next tile's loads start before this one is stored.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tl.load(tiles + 3) * across, tl.num_programs(0), flatten=True):
        line = tiles + 4 * (tile // across)
        slot, start, left = tl.load(line), tl.load(line + 1), tile % across * COLUMNS
        if slots is not None:
            slot = tl.load(slots + slot).to(tl.int32)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, LENGTH, DEPTH):
            if TRANSPOSE:
                weight = weights.load([slot, left, k]).reshape(COLUMNS, DEPTH).T
            else:
                weight = weights.load([slot, k, left]).reshape(DEPTH, COLUMNS)
            total = tl.dot(x.load([start, k]), weight, total, input_precision="ieee")

        finished += tl.num_programs(0)
        line = tiles + 4 * (finished // across)
        expert, first, end = tl.load(line), tl.load(line + 1), tl.load(line + 2)
        column = finished % across * COLUMNS
        if weight_amax is not None:
            amax = tl.load(weight_amax + expert)
            if x_amax is not None:
                row = first + tl.arange(0, ROWS)
                amax = (tl.load(x_amax + row, row < end) * amax)[:, None]
            total = apply_outer_scales(total, amax, UNIT, PER_TOKEN)
        if bias is not None:
            at = column + tl.arange(0, COLUMNS)
            total += tl.load(bias + expert * WIDTH + at, at < WIDTH).to(tl.float32)[None, :]
        # Storing by halves leaves shared memory for one more stage of loads.
        a, b = total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        _store(out, first, end, column, a)
        _store(out, first, end, column + COLUMNS // 2, b)


@triton.jit
def _store(out: tl.tensor, first: tl.tensor, end: tl.tensor, column: tl.tensor, values: tl.tensor) -> None:
    """The copy engine drops the rows from `end` on, which belong to the next expert."""
    a, b, row = to_ragged_indices(first, end - first, 0)
    out.store([a, b, row, column], values.to(out.dtype).reshape(1, 1, values.shape[0], values.shape[1]))
