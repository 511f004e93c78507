"""A sampler's packed experts in four launches: sort and quantize, fc1 and SwiGLU, quantize, fc2."""

from torch import Tensor

from megatron_nvfp4.formats import NVFP4, Format
from megatron_nvfp4.numerics.kernels import Operand
from megatron_nvfp4.numerics.kernels.gpu.activation import swiglu
from megatron_nvfp4.numerics.kernels.gpu.narrow_product import narrow_product
from megatron_nvfp4.numerics.kernels.gpu.products import is_first, widened_product
from megatron_nvfp4.numerics.kernels.gpu.quantize import WIDEST_ROW, quantize_rows
from megatron_nvfp4.numerics.kernels.gpu.routing import copy_to_rows
from megatron_nvfp4.numerics.kernels.gpu.sorting import SPAN, sort_into_tiles
from megatron_nvfp4.numerics.kernels.gpu.tilings import NARROW, job_for, tilings


def packed_experts(
    x: Tensor, chosen: Tensor, probs: Tensor,
    fc1_codes: Tensor, fc1_scales: Tensor, fc1_amax: Tensor | None, fc1_format: Format,
    fc2_codes: Tensor, fc2_scales: Tensor, fc2_amax: Tensor | None, fc2_format: Format,
    fc1_activations: Format | None, fc2_activations: Format | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    fc1 = Operand(fc1_codes, fc1_scales, fc1_amax, fc1_format)
    fc2 = Operand(fc2_codes, fc2_scales, fc2_amax, fc2_format)
    formats, experts, top = (fc1_activations, fc2_activations), len(fc1_codes), chosen.shape[1]
    if is_first(x, fc1_codes.shape, fc1_format, fc2_format, formats, chosen.dtype, probs.dtype, top):
        # With one expert's weights, or widening them would take much memory.
        many = (part.new_zeros(SPAN // top + 1, part.shape[1]) for part in (x, chosen, probs))
        first = Operand(fc1_codes[:1], fc1_scales[:1], fc1_amax, fc1_format)
        second = Operand(fc2_codes[:1], fc2_scales[:1], fc2_amax, fc2_format)
        _results(tuple(many), experts, first, second, formats, "wide")
        for job in NARROW:
            _results((x[:1], chosen[:1], probs[:1]), experts, fc1, fc2, formats, job)
    job = job_for(chosen.numel(), experts, x.device)
    return _results((x, chosen, probs), experts, fc1, fc2, formats, job)


def _results(
    batch: tuple[Tensor, ...], experts: int, fc1: Operand, fc2: Operand,
    formats: tuple[Format | None, Format | None], job: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (x, chosen, probs), (first, second) = batch, formats
    tiling = tilings(x.device)[job]
    if isinstance(first, NVFP4) and x.shape[1] <= WIDEST_ROW:
        order = sort_into_tiles(chosen, probs, experts, tiling.rows, (x, first))
        assert order.products is not None
        tokens = Operand(order.products, None, order.amax, first)
    else:
        order, tokens = sort_into_tiles(chosen, probs, experts, tiling.rows), _quantized(x, None, first)
    if job in NARROW:
        hidden = narrow_product(tokens, fc1, order.tiles, tiling, x.dtype, None, order.tokens, order.probs)
        rows = _quantized(hidden, None, second)
        return narrow_product(rows, fc2, order.tiles, tiling, x.dtype, tiles_are_old=True), order.rows
    amax = None if tokens.amax is None else copy_to_rows(tokens.amax[:, None], order.rows)[:, 0]
    rows = Operand(copy_to_rows(tokens.values, order.rows), None, amax, first)
    rows = _quantized(widened_product(rows, fc1, order.counts, x.dtype), order.probs, second)
    return widened_product(rows, fc2, order.counts, x.dtype), order.rows


def _quantized(x: Tensor, probs: Tensor | None, fmt: Format | None) -> Operand:
    if fmt is None:
        return Operand(x if probs is None else swiglu(x, probs))
    _, _, amax, products = quantize_rows(x, probs, None, fmt, True)
    return Operand(products, None, amax if fmt.has_outer_scale else None, fmt)
