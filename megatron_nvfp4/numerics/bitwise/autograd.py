"""Gives an exact forward the gradient of the same function as PyTorch computes it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def with_gradient_of(
    ordinary: Callable[..., Tensor], exact: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    """`exact(*inputs)`. Its backward runs `ordinary` on the inputs, so nothing else is kept."""
    return _Recomputed.apply(ordinary, exact, *inputs) if torch.is_grad_enabled() else exact(*inputs)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ordinary: Callable[..., Tensor], exact: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.ordinary = ordinary
        ctx.save_for_backward(*inputs)
        return exact(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        inputs = [tensor.detach().requires_grad_(wanted) for tensor, wanted in pairs]
        with torch.enable_grad():
            out = ctx.ordinary(*inputs)
        grads = iter(torch.autograd.grad(out, [tensor for tensor in inputs if tensor.requires_grad], grad))
        return None, None, *(next(grads) if tensor.requires_grad else None for tensor in inputs)
