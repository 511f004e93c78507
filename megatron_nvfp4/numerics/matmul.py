"""Grouped matrix products. Rows are sorted by expert and `counts` gives the rows of each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics import operators
from megatron_nvfp4.numerics.operators import format_key
from megatron_nvfp4.numerics.quantizer import (
    FLOAT_TYPES,
    AmaxReducer,
    QuantizedTensor,
    check_alike,
    quantize_input,
)

# A matrix for each expert, one stack of them, or a packed stack.
Experts = Sequence[Tensor] | Tensor | QuantizedTensor


def forward_product(
    x: Tensor,
    probs: Tensor | None,
    weights: Experts,
    counts: Tensor,
    activations: Format | None,
    bias: Tensor | None = None,
    reduce_amax: AmaxReducer | None = None,
    *,
    spare_rows: bool = False,
) -> tuple[Tensor, Tensor | QuantizedTensor]:
    """rows·Wᵀ as Blackwell computes it: exact code-times-scale products, outer scales last.

    The rows are `x`, or `swiglu(x, probs)`, quantized to `activations`. They are returned too.
    With `spare_rows`, `counts` has one more entry, for last rows that belong to no expert.
    """
    _check(x, probs, weights, counts[:-1] if spare_rows else counts, activations, bias)
    rows: Tensor | QuantizedTensor
    if activations is None:
        rows = operand = x if probs is None else operators.swiglu(x, probs)
        x_amax, x_format = None, None
    else:
        rows, operand = quantize_input(x, probs, counts, activations, reduce_amax, with_products=True)
        x_amax, x_format = rows.amax, format_key(activations)
    if not isinstance(weights, QuantizedTensor):
        return operators.product(operand, _listed(weights), counts, bias, True), rows
    return operators.packed_product(
        operand, x_amax, x_format, *packed_parts(weights), counts, bias, x.dtype
    ), rows


def input_gradient(grad: Tensor, weights: Experts, counts: Tensor) -> Tensor:
    """dY·W, with packed weights dequantized to the gradient's type first."""
    if isinstance(weights, QuantizedTensor):
        return operators.packed_input_gradient(grad, *packed_parts(weights), counts)
    return operators.product(grad, _listed(weights), counts, None, False)


def weight_gradient(grad: Tensor, x: Tensor | QuantizedTensor, counts: Tensor) -> Tensor:
    """dYᵀ·X for each expert, stacked, with packed rows dequantized to the gradient's type first."""
    return operators.weight_gradient(grad, x if isinstance(x, Tensor) else x.dequantize(grad.dtype), counts)


def _listed(weights: Sequence[Tensor] | Tensor) -> list[Tensor]:
    return [weights] if isinstance(weights, Tensor) else list(weights)


def packed_parts(weights: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor | None, str]:
    amax = None if weights.amax is None else weights.amax.reshape(-1)
    return weights.codes, weights.scales, amax, format_key(weights.format)


def _check(
    x: Tensor,
    probs: Tensor | None,
    weights: Experts,
    counts: Tensor,
    activations: Format | None,
    bias: Tensor | None,
) -> None:
    if isinstance(weights, QuantizedTensor):
        shape, device, fmt = tuple(weights.shape), weights.codes.device, weights.format
        if weights.amax is not None and weights.amax.numel() != shape[0]:
            raise InputError("Packed weights need one amax for each expert; use quantize_experts.")
    elif isinstance(weights, Tensor):
        shape, device, fmt = tuple(weights.shape), weights.device, None
    else:
        check_alike(weights)
        shape, device, fmt = (len(weights), *weights[0].shape), weights[0].device, None
    if activations is not None and type(activations) is not type(fmt):
        raise InputError("Quantized activations need packed weights in the same format.")
    if len(shape) != 3 or x.ndim != 2 or x.shape[1] != shape[2] * (1 if probs is None else 2):
        raise InputError(
            f"An input of shape {tuple(x.shape)}{'' if probs is None else ', halved by SwiGLU,'} does not "
            f"fit weights of shape {shape}; they must be [rows, inputs] and [experts, outputs, inputs]."
        )
    if x.dtype not in FLOAT_TYPES:
        raise InputError(f"The input is {x.dtype}; convert it to bfloat16, float16 or float32.")
    if counts.shape != shape[:1] or counts.dtype not in (torch.int32, torch.int64):
        raise InputError(
            f"counts must hold an int32 or int64 for each of {shape[0]} experts, "
            f"but is {tuple(counts.shape)} {counts.dtype}."
        )
    if probs is not None and probs.shape != x.shape[:1]:
        raise InputError(f"probs must have an entry for each of {x.shape[0]} rows, but has {probs.numel()}.")
    if bias is not None and bias.shape != shape[:2]:
        raise InputError(f"The bias must have shape {shape[:2]}, but has {tuple(bias.shape)}.")
    if device != x.device or any(other is not None and other.device != device for other in (probs, bias)):
        raise InputError(f"The input is on {x.device}; move the weights, the bias and probs there too.")
