"""Chooses the kernel for each grouped product."""

import torch
from torch import Tensor

from megatron_nvfp4.formats import NVFP4, Format
from megatron_nvfp4.numerics.kernels import Operand
from megatron_nvfp4.numerics.kernels.gpu.dequantize import widen
from megatron_nvfp4.numerics.kernels.gpu.interleaved import interleaves, widen_interleaved
from megatron_nvfp4.numerics.kernels.gpu.narrow_product import narrow_product
from megatron_nvfp4.numerics.kernels.gpu.outer_product import outer_product
from megatron_nvfp4.numerics.kernels.gpu.outer_scales import scale_settings
from megatron_nvfp4.numerics.kernels.gpu.tiles import tile_table
from megatron_nvfp4.numerics.kernels.gpu.tilings import NARROW, job_for, tilings
from megatron_nvfp4.numerics.kernels.gpu.wide_product import wide_product

_compiled: set[tuple[object, ...]] = set()


def product(x: Tensor, weights: list[Tensor], counts: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
    dtype = x.dtype
    if weights[0].dtype != dtype:
        x, weights = x.float(), [weight.float() for weight in weights]
    return wide_product(x, weights, _beside(counts, x), bias, transpose, dtype)


def packed_product(
    x: Tensor,
    x_amax: Tensor | None,
    x_format: Format | None,
    codes: Tensor,
    scales: Tensor,
    amax: Tensor | None,
    fmt: Format,
    counts: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    counts = _beside(counts, x)
    if x.dtype == torch.float16 and not isinstance(fmt, NVFP4):
        x = x.float()  # MXFP8's scales reach outside FP16's range.
    jobs = NARROW if x.dtype == torch.bfloat16 and x.shape[1] % 32 == 0 else {}

    def multiply(x: Tensor, counts: Tensor, experts: int, job: str) -> Tensor:
        rows, tiling = Operand(x, None, x_amax, x_format), tilings(x.device)[job]
        weights = Operand(codes[:experts], scales[:experts], amax, fmt)
        if job not in jobs or not len(x):
            return widened_product(rows, weights, counts, dtype, bias)
        tiles = tile_table(counts, len(weights.values), len(x), tiling.rows)
        return narrow_product(rows, weights, tiles, tiling, dtype, bias)

    if is_first(x, codes.shape, x_format, fmt, counts.dtype, bias is not None and bias.dtype, dtype):
        one_row = (torch.arange(len(counts), device=x.device) == 0).to(counts.dtype)
        for job in (*jobs, "wide"):
            multiply(x[:1], one_row, 1, job)
    return multiply(x, counts, len(counts), job_for(len(x), len(codes), x.device))


def widened_product(
    x: Operand, weights: Operand, counts: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """For so many rows that it pays to widen the weights once, in memory."""
    codes, scales, amax, fmt = weights
    assert scales is not None and fmt is not None
    if interleaves(x.format, x.values.shape[1]):
        stack = widen_interleaved(codes, scales)
    else:
        stack = widen(codes, scales, None, fmt, x.values.dtype)
    return wide_product(
        x.values, [stack], counts, bias, True, dtype, x.amax, amax, scale_settings(x.format, fmt)
    )


def is_first(x: Tensor, *kind: object) -> bool:
    """The first call of a kind tries every kernel, so that no later token count waits for the compiler."""
    # A graph would repeat those trials for ever.
    if (
        not len(x)
        or (x.device, kind) in _compiled
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return False
    _compiled.add((x.device, kind))
    return True


def packed_input_gradient(
    grad: Tensor, codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: Format, counts: Tensor
) -> Tensor:
    return product(grad, [widen(codes, scales, amax, fmt, grad.dtype)], counts, None, False)


def weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    return outer_product(grad, x, _beside(counts, x))


def _beside(counts: Tensor, x: Tensor) -> Tensor:
    return counts.to(x.device).contiguous()
