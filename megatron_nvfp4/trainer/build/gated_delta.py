"""The gated delta layers of Qwen3-Next and Qwen3.5."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from megatron_nvfp4.errors import InputError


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
            config.deterministic_mode, config.gdn_kernel_backend = True, "torch"
        # The constructor demands that package even for the code that calls none of it.
        with patch.object(gated_delta_net.common, "HAVE_FLA", True):
            super().__init__(config, *args, **kwargs)
        self.A_log.data = self.A_log.data.float()  # as in engines; Megatron would round its exponential
        self._lengths: list[int] | None = None
        if self.gdn_backend == "torch":
            self.use_qk_l2norm = False
            self.gated_delta_rule = partial(self._rule_by_sequence, self.gated_delta_rule)

    def forward(self, *args: Any, packed_seq_params: Any = None, **kwargs: Any) -> Any:
        """Megatron's PyTorch code takes no packed sequences, so its stateful steps get them one by one."""
        self._lengths = None
        if packed_seq_params is not None and self.gdn_backend == "torch":
            if self.cp_size > 1:
                raise InputError(
                    "Gated delta layers need flash-linear-attention and a GPU to split packed sequences over "
                    "context ranks. Install it, or use optimizer.micro_batch_size."
                )
            edges = packed_seq_params.cu_seqlens_q_padded
            self._lengths = (packed_seq_params.cu_seqlens_q if edges is None else edges).diff().tolist()
            packed_seq_params = None
        return super().forward(*args, packed_seq_params=packed_seq_params, **kwargs)

    def pre_gated_delta_rule(self, projected: Tensor, batch: int, length: int, *args: Any) -> Any:
        prepare = super().pre_gated_delta_rule
        if self._lengths is None:
            return prepare(projected, batch, length, *args)
        parts = [prepare(part, batch, len(part), *args) for part in projected.split(self._lengths)]
        return [torch.cat(pieces, 1) for pieces in zip(*parts, strict=True)]

    def _rule_by_sequence(self, rule: Any, **inputs: Any) -> tuple[Tensor, None]:
        """Rounds where the sampler does: the step sizes, and not the normalised queries and keys."""
        query, key, values = inputs["q"].float(), inputs["k"].float(), inputs["v"]
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
        tensors = (query, key, values, inputs["g"], inputs["beta"].to(values.dtype))
        sequences = zip(*(x.split(self._lengths or x.shape[1], 1) for x in tensors), strict=True)
        return torch.cat([rule(*sequence)[0] for sequence in sequences], 1).to(values.dtype), None


class _OutputNorm(nn.Module):
    """Megatron stores this gain less one, and engines do not. In float32 the subtraction loses nothing."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(hidden_size, dtype=torch.float32)), eps

    def forward(self, x: Tensor) -> Tensor:
        gain = (self.weight + 1).to(x.dtype)  # what the sync sends
        return rms_norm(x.float(), gain.shape, gain.float(), self.eps)
