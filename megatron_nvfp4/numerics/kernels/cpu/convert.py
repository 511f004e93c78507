"""Tensors in and out of the compiled quantizing and widening loops."""

import torch
from torch import Tensor

from megatron_nvfp4.formats import MXFP8, Format
from megatron_nvfp4.numerics import reference
from megatron_nvfp4.numerics.kernels import empty_packed
from megatron_nvfp4.numerics.kernels.cpu import loops
from megatron_nvfp4.numerics.kernels.cpu.rowwise import swiglu
from megatron_nvfp4.numerics.kernels.cpu.threads import split

# Elements that take about as long as waking a thread is worth.
_QUANTIZE_SHARE = 1 << 17
_STREAM_SHARE = 1 << 21
_ERRORS = {None: loops.PLAIN, "mae": loops.MAE, "mse": loops.MSE}


def row_amax(x: Tensor) -> Tensor:
    x = _readable(x)
    rows, width = x.shape
    amax = x.new_empty(rows, dtype=torch.float32)
    least = _STREAM_SHARE // width + 1
    split(loops.run_amax, rows, least, x.data_ptr(), x.itemsize == 2, width, amax.data_ptr())
    return amax


def matrix_amax(matrices: list[Tensor]) -> Tensor:
    if not matrices[0].numel():
        return matrices[0].new_zeros(len(matrices), dtype=torch.float32)
    return torch.stack([row_amax(matrix) for matrix in matrices]).amax(1)


def quantize_rows(
    x: Tensor, probs: Tensor | None, amax: Tensor | None, fmt: Format, with_products: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x = x if probs is None else swiglu(x, probs)
    found = x.new_empty(0, dtype=torch.float32)
    if amax is None and fmt.has_outer_scale:
        amax = found = row_amax(x)
    codes, scales = empty_packed(x, x.shape, fmt)
    _quantize(x, amax, fmt, codes, scales)
    if not with_products:
        return codes, scales, found, x.new_empty(0, dtype=torch.bfloat16)
    return codes, scales, found, widen(codes, scales, None, fmt, torch.bfloat16)


def quantize_matrices(matrices: list[Tensor], amax: Tensor | None, fmt: Format) -> tuple[Tensor, Tensor]:
    codes, scales = empty_packed(matrices[0], (len(matrices), *matrices[0].shape), fmt)
    quantize_matrices_into(matrices, amax, fmt, codes, scales)
    return codes, scales


def quantize_matrices_into(
    matrices: list[Tensor], amax: Tensor | None, fmt: Format, codes: Tensor, scales: Tensor
) -> None:
    for index, matrix in enumerate(matrices):
        _quantize(matrix, None if amax is None else amax[index], fmt, codes[index], scales[index])


def widen(codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: Format, dtype: torch.dtype) -> Tensor:
    codes, scales = codes.contiguous(), scales.contiguous()
    out = codes.new_empty(*scales.shape[:-1], scales.shape[-1] * fmt.block_size, dtype=torch.float32)
    blocks, least = scales.numel(), _STREAM_SHARE // fmt.block_size
    addresses = codes.data_ptr(), scales.data_ptr(), out.data_ptr()
    if isinstance(fmt, MXFP8):
        split(loops.widen_mxfp8, blocks, least, *addresses)
    elif amax is None:
        split(loops.widen_nvfp4, blocks, least, *addresses, 0, blocks, fmt.ceiling)
    elif blocks:
        amax = amax.contiguous()
        run = blocks // amax.numel()
        split(loops.widen_nvfp4, blocks, least, *addresses, amax.data_ptr(), run, fmt.ceiling)
    return out.to(dtype)


def _quantize(x: Tensor, amax: Tensor | None, fmt: Format, codes: Tensor, scales: Tensor) -> None:
    blocks, least = scales.numel(), _QUANTIZE_SHARE // fmt.block_size
    if not blocks:
        return
    x = _readable(x)
    operands = x.data_ptr(), x.itemsize == 2, codes.data_ptr(), scales.data_ptr()
    if isinstance(fmt, MXFP8):
        split(loops.quantize_mxfp8, blocks, least, *operands)
        return
    assert amax is not None
    if fmt.block == "16x16":
        codes[:], scales[:] = reference.quantize_nvfp4(x, amax.repeat_interleave(len(x) // amax.numel()), fmt)
        return
    amax = amax.contiguous()
    settings = fmt.ceiling, _ERRORS[fmt.four_over_six], fmt.fast_error
    split(loops.quantize_nvfp4, blocks, least, *operands, amax.data_ptr(), blocks // amax.numel(), *settings)


def _readable(x: Tensor) -> Tensor:
    return (x.float() if x.dtype == torch.float16 else x).contiguous()
