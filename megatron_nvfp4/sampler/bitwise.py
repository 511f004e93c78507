"""Gives transformers' model the trainer's kernels. Its modules keep their places and their weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_nvfp4.numerics.bitwise import dense, rotary, router
from megatron_nvfp4.numerics.modules import PackedExperts


def make_bitwise(model: Any) -> None:
    """All but attention, which `fixed_shapes` supplies."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.forward = partial(_linear, module)  # type: ignore[method-assign]
        elif isinstance(module, nn.RMSNorm):
            module.forward = partial(_norm, module)  # type: ignore[method-assign]
        elif isinstance(getattr(module, "experts", None), PackedExperts):
            module.forward = partial(_sparse_block, module)
        elif hasattr(module, "gate_proj"):
            module.forward = partial(_mlp, module)
    model.model.rotary_emb = Angles(
        model.config.rope_parameters["rope_theta"], model.model.layers[0].self_attn.head_dim
    )


class Angles(nn.Module):
    """Cosines and sines from the trainer's table. transformers' rotation has the trainer's roundings."""

    def __init__(self, base: float, width: int) -> None:
        super().__init__()
        self._base, self._width = base, width

    def reach(self, positions: int, device: torch.device) -> None:
        self._table = rotary.rotary_table(self._base, self._width, positions, device)

    def forward(self, _: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        return self._table[position_ids].unflatten(-1, (2, -1)).tile(2).unbind(-2)


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return dense.linear(x, module.weight, module.bias)


def _norm(module: Any, x: Tensor) -> Tensor:
    return dense.rms_norm(x, module.weight, module.eps)


def _mlp(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(dense.swiglu(torch.cat([module.gate_proj(x), module.up_proj(x)], dim=-1)))


def _sparse_block(module: Any, hidden: Tensor) -> Tensor:
    x, gate = hidden.flatten(0, -2), module.router if hasattr(module, "router") else module.gate
    out = module.experts(x, *router.route(x, gate.weight, gate.top_k, getattr(gate, "norm_topk_prob", True)))
    if hasattr(module, "shared_expert"):
        out = out + module.shared_expert(x) * dense.sigmoid(module.shared_expert_gate(x))
    return out.view(hidden.shape)
