"""The quantized linear and grouped linear, with their straight-through backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import Format, LinearNumerics
from megatron_nvfp4.numerics import matmul, operators
from megatron_nvfp4.numerics.quantizer import AmaxReducer, QuantizedTensor, quantize_experts


def grouped_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    counts: Tensor,
    numerics: LinearNumerics,
    *,
    bias: Tensor | None = None,
    packed: QuantizedTensor | None = None,
    reduce_input_amax: AmaxReducer | None = None,
) -> Tensor:
    """Multiplies each expert's run of rows in `x` by that expert's weight, transposed.

    `counts` holds the rows of each expert, and `bias` a row for each. The weights are quantized
    afresh unless `packed` gives `quantize_experts(weights, ...)`; the caller vouches that it is current.
    """
    return swiglu_linear(x, None, weights, counts, numerics, bias, packed, reduce_input_amax)


def linear(
    x: Tensor,
    weight: Tensor,
    numerics: LinearNumerics,
    *,
    bias: Tensor | None = None,
    packed: QuantizedTensor | None = None,
    reduce_input_amax: AmaxReducer | None = None,
) -> Tensor:
    """`grouped_linear` for one weight and an input with any leading dimensions."""
    rows = x.reshape(-1, x.shape[-1])
    counts = torch.full((1,), rows.shape[0], device=x.device)
    bias = None if bias is None else bias[None]
    out = grouped_linear(
        rows, [weight], counts, numerics, bias=bias, packed=packed, reduce_input_amax=reduce_input_amax
    )
    return out.view(*x.shape[:-1], len(weight))


def packed_linear(
    x: Tensor,
    weights: QuantizedTensor | Tensor,
    counts: Tensor,
    activations: Format | None,
    bias: Tensor | None = None,
) -> Tensor:
    """The forward of `grouped_linear`, for a sampler that holds only packed weights."""
    return matmul.forward_product(x.detach(), None, weights, counts, activations, bias)[0]


def swiglu_linear(
    x: Tensor,
    probs: Tensor | None,
    weights: Sequence[Tensor],
    counts: Tensor,
    numerics: LinearNumerics,
    bias: Tensor | None = None,
    packed: QuantizedTensor | None = None,
    reduce_input_amax: AmaxReducer | None = None,
) -> Tensor:
    """`grouped_linear` of `swiglu(x, probs)`, quantized as it is computed; of `x` without `probs`."""
    if packed is None:
        packed = None if numerics.weights is None else quantize_experts(weights, numerics.weights)
    elif packed.format != numerics.weights or packed.shape != (len(weights), *weights[0].shape):
        raise InputError(
            f"packed holds {tuple(packed.shape)} in {packed.format}, but this linear has "
            f"{len(weights)} weights of shape {tuple(weights[0].shape)} in {numerics.weights}."
        )
    return _GroupedLinear.apply(x, probs, counts, numerics, bias, packed, reduce_input_amax, *weights)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        probs: Tensor | None,
        counts: Tensor,
        numerics: LinearNumerics,
        bias: Tensor | None,
        packed: QuantizedTensor | None,
        reduce_input_amax: AmaxReducer | None,
        *weights: Tensor,
    ) -> Tensor:
        experts = weights if packed is None else packed
        out, rows = matmul.forward_product(
            x, probs, experts, counts, numerics.activations, bias, reduce_input_amax
        )

        if numerics.backward == "high_precision":
            experts = weights
            if isinstance(rows, QuantizedTensor):
                rows = x if probs is None else operators.swiglu(x, probs)
        ctx.row_format = rows.format if isinstance(rows, QuantizedTensor) else None
        ctx.expert_format = experts.format if isinstance(experts, QuantizedTensor) else None
        row_parts = _parts(rows) if isinstance(rows, QuantizedTensor) else (rows, None, None)
        expert_parts = _parts(experts) if isinstance(experts, QuantizedTensor) else experts
        ctx.save_for_backward(counts, None if probs is None else x, probs, *row_parts, *expert_parts)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        counts, hidden, probs, x, x_scales, x_amax, *weights = ctx.saved_tensors
        rows = QuantizedTensor(x, x_scales, x_amax, ctx.row_format) if ctx.row_format else x
        experts: matmul.Experts = weights
        if ctx.expert_format:
            experts = QuantizedTensor(weights[0], weights[1], weights[2], ctx.expert_format)
        wants_x, wants_probs, _, _, wants_bias, _, _, *wants_weights = ctx.needs_input_grad

        grad_x = grad_probs = grad_bias = None
        if wants_x or wants_probs:
            grad_x = matmul.input_gradient(grad, experts, counts)
            if probs is not None:
                grad_x, grad_probs = operators.swiglu_gradient(grad_x, hidden, probs)
        grad_weights: Sequence[Tensor | None] = [None] * len(wants_weights)
        if any(wants_weights):
            grad_weights = matmul.weight_gradient(grad, rows, counts).unbind()
        if wants_bias:
            grad_bias = matmul.weight_gradient(grad, grad.new_ones(grad.shape[0], 16), counts)[:, :, 0]
        return grad_x, grad_probs, None, None, grad_bias, None, None, *grad_weights


def _parts(tensor: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor | None]:
    return tensor.codes, tensor.scales, tensor.amax
