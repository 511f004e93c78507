"""A whole block of SwiGLU experts: fc1, the activation times the router's probability, fc2.

Rows are sorted by expert and `counts` holds the rows of each. fc1 has its gate rows first, then
its up rows. `probs` has one entry a row and multiplies before fc2 quantizes, as in Megatron.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.numerics import operators
from megatron_nvfp4.numerics.linear import grouped_linear, swiglu_linear
from megatron_nvfp4.numerics.quantizer import QuantizedTensor


def expert_block(
    x: Tensor,
    fc1_weights: Sequence[Tensor],
    fc2_weights: Sequence[Tensor],
    counts: Tensor,
    probs: Tensor,
    fc1_numerics: LinearNumerics,
    fc2_numerics: LinearNumerics,
    *,
    packed: tuple[QuantizedTensor | None, QuantizedTensor | None] = (None, None),
) -> Tensor:
    """The trainer's block. `packed` gives current `quantize_experts` results, as in `grouped_linear`."""
    hidden = grouped_linear(x, fc1_weights, counts, fc1_numerics, packed=packed[0])
    return swiglu_linear(hidden, probs.reshape(-1), fc2_weights, counts, fc2_numerics, packed=packed[1])


def weighted_swiglu(hidden: Tensor, probs: Tensor) -> Tensor:
    """The block's activation alone, with the same bits, for callers that run fc1 and fc2 themselves."""
    if (
        hidden.ndim != 2
        or hidden.shape[1] % 2
        or probs.numel() != hidden.shape[0]
        or probs.device != hidden.device
    ):
        raise InputError(
            f"SwiGLU needs [rows, 2 * width] and a probability for each row on one device, but got "
            f"{tuple(hidden.shape)} on {hidden.device} and {tuple(probs.shape)} on {probs.device}."
        )
    return _WeightedSwiGLU.apply(hidden, probs.reshape(-1))


class _WeightedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, probs: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, probs)
        return operators.swiglu(hidden, probs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return operators.swiglu_gradient(grad, *ctx.saved_tensors)
