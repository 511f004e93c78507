"""Plain PyTorch modules for the places where Megatron's own need TransformerEngine."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm


class RMSNorm(nn.RMSNorm):
    """Megatron's wrapper refuses zero-centred gains, and the sequence parallelism that MoE with TP needs."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        if self.zero_centered_gamma:
            nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if not self.zero_centered_gamma:
            return super().forward(x)
        return rms_norm(x.float(), self.normalized_shape, self.weight.float() + 1, self.eps).to(x.dtype)


class LayerNorm(nn.LayerNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)


class WholeLinear(nn.Module):
    """A linear of which every tensor-parallel rank has all."""

    def __init__(self, inputs: int, outputs: int, *, config: Any, **_: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return linear(x, self.weight), None
