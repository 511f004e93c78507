"""Linears, norms and activations in BF16, for inputs with any leading dimensions."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.bitwise import operators
from megatron_nvfp4.numerics.bitwise.autograd import with_gradient_of
from megatron_nvfp4.numerics.experts import weighted_swiglu


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """The bias is added in float32, before the one rounding."""
    require_bf16(x, weight, bias)
    if weight.ndim != 2 or x.shape[-1] != weight.shape[1] or (bias is not None and len(bias) != len(weight)):
        raise InputError(f"An input of shape {tuple(x.shape)} does not fit weights of {tuple(weight.shape)}.")
    return _Linear.apply(x, weight, bias, dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    """In float32, with one rounding. A zero-centred weight is the gain less one."""
    require_bf16(x, weight)
    if weight.shape != x.shape[-1:]:
        raise InputError(f"An input of shape {tuple(x.shape)} does not fit a norm of {tuple(weight.shape)}.")

    def ordinary(x: Tensor, weight: Tensor) -> Tensor:
        if zero_centered:
            return functional.rms_norm(x.float(), weight.shape, weight.float() + 1, eps).to(x.dtype)
        return functional.rms_norm(x, weight.shape, weight, eps)

    def exact(x: Tensor, weight: Tensor) -> Tensor:
        return operators.rms_norm(x.reshape(-1, len(weight)), weight, eps, zero_centered).view(x.shape)

    return with_gradient_of(ordinary, exact, x, weight)


def swiglu(hidden: Tensor) -> Tensor:
    """Of the gate's columns, then the up projection's, as the experts compute it."""
    rows = hidden.reshape(-1, hidden.shape[-1])
    out = weighted_swiglu(rows, rows.new_ones(len(rows), dtype=torch.float32))
    return out.view(*hidden.shape[:-1], out.shape[1])


def sigmoid(x: Tensor) -> Tensor:
    require_bf16(x)
    return with_gradient_of(torch.sigmoid, lambda x: _sigmoids(x.device)[x.view(torch.int16).int()], x)


def require_bf16(first: Tensor, *others: Tensor | None) -> None:
    for tensor in (first, *others):
        if tensor is not None and (tensor.dtype != torch.bfloat16 or tensor.device != first.device):
            raise InputError(
                f"Bitwise mode computes in bfloat16 on one device, here {first.device}, but was given "
                f"{tensor.dtype} on {tensor.device}. Convert the model."
            )


@cache
def _sigmoids(device: torch.device) -> Tensor:
    """Of every BF16 number, by its bits."""
    numbers = torch.arange(1 << 16, device="cpu").to(torch.int16).view(torch.bfloat16)
    return numbers.double().sigmoid().bfloat16().to(device)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = operators.dense_product(x.reshape(-1, x.shape[-1]), weight, bias, dtype)
        # Not a view, which autograd would forbid callers to change in place.
        return torch.ops.aten._unsafe_view(out, (*x.shape[:-1], len(weight)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        # BF16 products are slow on most CPUs.
        dtype = x.dtype if x.is_cuda else torch.float32
        rows = grad.reshape(-1, len(weight)).to(dtype)
        return (
            (rows @ weight.to(dtype)).view(x.shape) if wants_x else None,
            rows.T @ x.reshape(-1, x.shape[-1]).to(dtype) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
            None,
        )
