"""Launches the quantizers."""

import torch
import triton
from torch import Tensor

from megatron_nvfp4.formats import MXFP8, NVFP4, Format
from megatron_nvfp4.numerics import reference
from megatron_nvfp4.numerics.kernels import empty_packed
from megatron_nvfp4.numerics.kernels.gpu import nvfp4_block
from megatron_nvfp4.numerics.kernels.gpu.activation import swiglu
from megatron_nvfp4.numerics.kernels.gpu.amax import row_amax
from megatron_nvfp4.numerics.kernels.gpu.dequantize import widen
from megatron_nvfp4.numerics.kernels.gpu.hardware import starts_early
from megatron_nvfp4.numerics.kernels.gpu.interleaved import interleaves, widen_interleaved
from megatron_nvfp4.numerics.kernels.gpu.memory import address_table, locate, optional_dense
from megatron_nvfp4.numerics.kernels.gpu.mxfp8 import quantize_mxfp8
from megatron_nvfp4.numerics.kernels.gpu.nvfp4 import quantize_nvfp4

_ERRORS = {None: nvfp4_block.PLAIN.value, "mae": nvfp4_block.MAE.value, "mse": nvfp4_block.MSE.value}
_NVFP4_TILE = 128
_MXFP8_TILE = 64
# One program finds a row's amax, with a thread for each block.
WIDEST_ROW = 1024 * NVFP4.block_size


def quantize_rows(
    x: Tensor, probs: Tensor | None, amax: Tensor | None, fmt: Format, with_products: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, width = shape = x.shape[0], x.shape[1] // (1 if probs is None else 2)
    find_amax = amax is None and isinstance(fmt, NVFP4)
    found = x.new_empty(rows if find_amax else 0, dtype=torch.float32)
    if _tiled(fmt) or (find_amax and width > WIDEST_ROW):
        x, probs = x if probs is None else swiglu(x, probs), None
        if find_amax:
            found, find_amax = row_amax(x), False
            amax = found
    products = x.new_empty(shape if with_products else (0,), dtype=torch.bfloat16)
    if amax is not None and rows and amax.numel() not in (1, rows):
        amax = amax.repeat_interleave(rows // amax.numel())
    if _tiled(fmt):
        codes, scales = _by_reference(x, amax, fmt)
        if with_products and interleaves(fmt, width):
            products = widen_interleaved(codes, scales)
        elif with_products:
            products = widen(codes, scales, None, fmt, products.dtype)
        return codes, scales, found, products

    codes, scales = empty_packed(x, shape, fmt)
    outputs = codes, scales, products if with_products else None
    amax_stride = int(amax is not None and amax.numel() > 1)
    _launch([x], probs, outputs, fmt, found if find_amax else amax, amax_stride, find_amax)
    return codes, scales, found, products


def quantize_matrices(matrices: list[Tensor], amax: Tensor | None, fmt: Format) -> tuple[Tensor, Tensor]:
    codes, scales = empty_packed(matrices[0], (len(matrices), *matrices[0].shape), fmt)
    quantize_matrices_into(matrices, amax, fmt, codes, scales)
    return codes, scales


def quantize_matrices_into(
    matrices: list[Tensor], amax: Tensor | None, fmt: Format, codes: Tensor, scales: Tensor
) -> None:
    if _tiled(fmt):
        assert amax is not None
        for index, matrix in enumerate(matrices):
            codes[index], scales[index] = _by_reference(matrix, amax[index], fmt)
    else:
        _launch(matrices, None, (codes, scales, None), fmt, amax, 0, False)


def _tiled(fmt: Format) -> bool:
    return isinstance(fmt, NVFP4) and fmt.block == "16x16"


def _by_reference(x: Tensor, amax: Tensor | None, fmt: Format) -> tuple[Tensor, Tensor]:
    assert amax is not None and isinstance(fmt, NVFP4)
    codes, scales = reference.quantize_nvfp4(x, amax.reshape(-1).expand(len(x)), fmt)
    return codes.contiguous(), scales.contiguous()


def _launch(
    matrices: list[Tensor],
    probs: Tensor | None,
    outputs: tuple[Tensor, Tensor, Tensor | None],
    fmt: Format,
    amax: Tensor | None,
    amax_stride: int,
    find_amax: bool,
) -> None:
    matrices, addresses = locate(matrices)
    rows, blocks = outputs[1].shape[-2:]
    if probs is None and outputs[2] is None and not (find_amax or amax_stride):
        rows, blocks = rows * blocks, 1  # rows do not matter, so one kernel serves every width
    operands = matrices[0], address_table(addresses, matrices[0]), optional_dense(probs), *outputs, rows
    # A fused multiply-add would round once where the definition rounds twice.
    if isinstance(fmt, MXFP8):
        grid = triton.cdiv(rows * blocks, _MXFP8_TILE), len(matrices)
        quantize_mxfp8[grid](*operands, blocks, _MXFP8_TILE, enable_fp_fusion=False)
        return
    settings = nvfp4_settings(blocks, fmt, find_amax)
    quantize_nvfp4[nvfp4_programs(rows, settings), len(matrices)](
        *operands, optional_dense(amax), amax_stride, settings,
        num_warps=settings[1] // 32, enable_fp_fusion=False, launch_pdl=starts_early(matrices[0]),
    )  # fmt: skip


def nvfp4_settings(blocks: int, fmt: NVFP4, find_amax: bool) -> tuple[int, ...]:
    """The constants of `quantize_tile`. The second is the number of threads."""
    lanes = triton.next_power_of_2(blocks) if find_amax else 0
    return (
        blocks,
        max(lanes, _NVFP4_TILE),
        lanes,
        fmt.ceiling,
        _ERRORS[fmt.four_over_six],
        bool(fmt.fast_error),
    )


def nvfp4_programs(rows: int, settings: tuple[int, ...]) -> int:
    blocks, tile, lanes = settings[:3]
    return -(-rows * (lanes or blocks) // tile)
