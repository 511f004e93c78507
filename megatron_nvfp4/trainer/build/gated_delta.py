"""The gated delta layers of Qwen3-Next and Qwen3.5."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec
from torch import Tensor, nn
from torch.nn.functional import rms_norm


def with_gated_delta(layer: Any) -> Any:
    """Puts one in place of the attention among a layer's submodules."""
    linears = (ColumnParallelLinear, RowParallelLinear)
    keys = dict(layer.sharded_state_dict_keys_map)
    if te.HAVE_TE:
        linears = (te.TELayerNormColumnParallelLinear, te.TERowParallelLinear)
    else:
        keys["input_layernorm."] = "self_attention.in_proj.layer_norm_"
    parts = gated_delta_net.GatedDeltaNetSubmodules(linears[0], _OutputNorm, linears[1])
    return replace(
        layer, self_attention=ModuleSpec(GatedDelta, submodules=parts), sharded_state_dict_keys_map=keys
    )


class GatedDelta(gated_delta_net.GatedDeltaNet):
    """Uses the kernels of flash-linear-attention where they can run, and else Megatron's PyTorch code."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        if not (gated_delta_net.common.HAVE_FLA and torch.cuda.is_available()):
            config = copy(config)
            config.gdn_kernel_backend = "torch"
        # The constructor demands that package even for the code that calls none of it.
        with patch.object(gated_delta_net.common, "HAVE_FLA", True):
            super().__init__(config, *args, **kwargs)
        self.A_log.data = self.A_log.data.float()  # as in engines; Megatron would round its exponential
        if self.gdn_backend == "torch":
            self.use_qk_l2norm, self.gated_delta_rule = False, _rule_by_sequence

    def pre_gated_delta_rule(
        self, projected: Tensor, batch: int, length: int, ranks: int, group: Any, edges: Tensor | None = None
    ) -> Any:
        """Megatron's PyTorch code takes no packed sequences, so it gets them one by one."""
        prepare = super().pre_gated_delta_rule
        if self.gdn_backend != "torch":
            return prepare(projected, batch, length, ranks, group, edges)
        with patch.object(self.config, "deterministic_mode", True):  # which chooses PyTorch's convolution
            parts = [
                prepare(part, batch, len(part), ranks, group) for part in _sequences(projected, edges, 0)
            ]
        return [torch.cat(pieces, 1) for pieces in zip(*parts, strict=True)]


def _rule_by_sequence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None, **_: Any
) -> tuple[Tensor, None]:
    """Rounds where the sampler does: the step sizes, and not the normalised queries and keys."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q.float(), k.float()))
    sequences = zip(*(_sequences(x, cu_seqlens, 1) for x in (q, k, v, g, beta.to(v.dtype))), strict=True)
    outputs = [gated_delta_net.torch_chunk_gated_delta_rule(*sequence)[0] for sequence in sequences]
    return torch.cat(outputs, 1).to(v.dtype), None


def _sequences(tensor: Tensor, edges: Tensor | None, dim: int) -> Sequence[Tensor]:
    return [tensor] if edges is None else tensor.split(edges.diff().tolist(), dim)


class _OutputNorm(nn.Module):
    """Megatron stores this gain less one, and engines do not. In float32 the subtraction loses nothing."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(hidden_size, dtype=torch.float32)), eps

    def forward(self, x: Tensor) -> Tensor:
        gain = (self.weight + 1).to(x.dtype)  # what the sync sends
        return rms_norm(x.float(), gain.shape, gain.float(), self.eps)
