"""Chooses the kernel for each grouped product."""

import torch
from torch import Tensor

from megatron_nvfp4.formats import NVFP4, Format
from megatron_nvfp4.numerics.kernels import gathered
from megatron_nvfp4.numerics.kernels.gpu.dequantize import widen
from megatron_nvfp4.numerics.kernels.gpu.interleaved import interleaves, widen_interleaved
from megatron_nvfp4.numerics.kernels.gpu.narrow_product import narrow_product
from megatron_nvfp4.numerics.kernels.gpu.outer_product import outer_product
from megatron_nvfp4.numerics.kernels.gpu.outer_scales import scale_settings
from megatron_nvfp4.numerics.kernels.gpu.tilings import NARROW, tilings
from megatron_nvfp4.numerics.kernels.gpu.wide_product import wide_product

# A taller tile comes faster through the copy engine, which cannot gather.
_TALLEST_GATHERED = 32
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
    sources: Tensor | None,
) -> Tensor:
    counts, settings = _beside(counts, x), scale_settings(x_format, fmt)
    if x.dtype == torch.float16 and not isinstance(fmt, NVFP4):
        x = x.float()  # MXFP8's scales reach outside FP16's range.
    jobs = NARROW if x.dtype == torch.bfloat16 and x.shape[1] % 32 == 0 else {}
    interleaved = interleaves(x_format, x.shape[1])

    def multiply(x: Tensor, sources: Tensor | None, counts: Tensor, experts: int, job: str) -> Tensor:
        packed, tiling, row_amax = (codes[:experts], scales[:experts]), tilings(x.device)[job], x_amax
        if tiling.rows > _TALLEST_GATHERED:
            (x, row_amax), sources = gathered(x, x_amax, sources), None
        if job in jobs:
            operands = x, row_amax, sources, *packed, amax
            return narrow_product(*operands, fmt, counts, bias, dtype, settings, tiling, interleaved)
        weights = widen_interleaved(*packed) if interleaved else widen(*packed, None, fmt, x.dtype)
        return wide_product(x, [weights], counts, bias, True, dtype, row_amax, amax, settings)

    # The first call runs one row through every kernel, so that no later token count waits for the compiler.
    kind = x.device, codes.shape, x_format, fmt, counts.dtype, bias is not None and bias.dtype, dtype
    if len(x) and (kind, sources is None) not in _compiled:
        one_row = (torch.arange(len(counts), device=x.device) == 0).to(counts.dtype)
        for job in (*jobs, "wide"):
            multiply(x[:1], None if sources is None else sources.new_zeros(1), one_row, 1, job)
        _compiled.add((kind, sources is None))
    rows = len(x if sources is None else sources)
    job = next((job for job, most in jobs.items() if rows <= most * len(codes)), "wide")
    return multiply(x, sources, counts, len(counts), job)


def packed_input_gradient(
    grad: Tensor, codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: Format, counts: Tensor
) -> Tensor:
    return product(grad, [widen(codes, scales, amax, fmt, grad.dtype)], counts, None, False)


def weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    return outer_product(grad, x, _beside(counts, x))


def _beside(counts: Tensor, x: Tensor) -> Tensor:
    return counts.to(x.device).contiguous()
