"""Modules that compute from packed weights, as a sampler holds them."""

import torch
from torch import Tensor, nn

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.numerics.linear import packed_linear
from megatron_nvfp4.numerics.quantizer import QuantizedTensor
from megatron_nvfp4.numerics.routing import routed_experts

Value = Tensor | QuantizedTensor


class Stack:
    """Equally shaped matrices, in the form that their precision gives them."""

    def __init__(
        self, count: int, rows: int, columns: int, numerics: LinearNumerics, device: torch.device
    ) -> None:
        self.activations, self.rows = numerics.activations, rows
        fmt = numerics.weights

        def empty(width: int, dtype: torch.dtype = torch.uint8) -> Tensor:
            return torch.empty(count, rows, width, dtype=dtype, device=device)

        self.value: Value
        if fmt is None:
            self.value = empty(columns, torch.bfloat16)
        else:
            codes, scales = empty(columns // fmt.codes_per_byte), empty(columns // fmt.block_size)
            amax = torch.empty(count, device=device) if fmt.has_outer_scale else None
            self.value = QuantizedTensor(codes, scales, amax, fmt)

    def load(self, value: Value, first_matrix: int = 0, first_row: int = 0) -> None:
        if getattr(value, "format", None) != getattr(self.value, "format", None):
            raise RunError("The sampler was sent a weight in another format than its plan gives it.")
        matrices = slice(first_matrix, first_matrix + value.shape[0])
        rows = slice(first_row, first_row + self.rows)
        if isinstance(value, QuantizedTensor) and isinstance(self.value, QuantizedTensor):
            self.value.codes[matrices] = value.codes[:, rows]
            self.value.scales[matrices] = value.scales[:, rows]
            if self.value.amax is not None and value.amax is not None:
                self.value.amax[matrices] = value.amax
        elif isinstance(value, Tensor) and isinstance(self.value, Tensor):
            self.value[matrices] = value[:, rows]


class PackedExperts(nn.Module):
    last_chosen: Tensor

    def __init__(self, fc1: Stack, fc2: Stack) -> None:
        super().__init__()
        self.fc1, self.fc2 = fc1, fc2

    def forward(self, hidden: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        self.last_chosen = chosen
        fc1, fc2 = self.fc1, self.fc2
        return routed_experts(hidden, chosen, probs, fc1.value, fc2.value, fc1.activations, fc2.activations)


class PackedLinear(nn.Module):
    def __init__(self, stack: Stack, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.stack, self.bias = stack, bias

    def forward(self, x: Tensor) -> Tensor:
        assert isinstance(self.stack.value, QuantizedTensor)
        rows = x.flatten(0, -2)
        counts = torch.full((1,), len(rows), device=x.device)
        bias = None if self.bias is None else self.bias[None]
        out = packed_linear(rows, self.stack.value, counts, self.stack.activations, bias)
        return out.view(*x.shape[:-1], -1)
