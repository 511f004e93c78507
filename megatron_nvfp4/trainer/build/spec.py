"""Megatron's layer specs, completed for machines without TransformerEngine."""

from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import nn

from megatron_nvfp4.trainer.build.attention import CausalAttention
from megatron_nvfp4.trainer.build.grouped import GroupedLinear


def block_spec(config: Any, vp_stage: int | None = None) -> Any:
    """The decoder's spec for this pipeline chunk, with RMSNorm and grouped experts."""
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=HAVE_TE, vp_stage=vp_stage)
    if HAVE_TE:
        return block
    layers = [
        replace(layer, submodules=portable_layer(layer.submodules, config)) for layer in block.layer_specs
    ]
    return replace(block, layer_specs=layers, layer_norm=RMSNorm)


def portable_layer(local: Any, config: Any) -> Any:
    """Turns the submodules of Megatron's local layer spec into ones with TE's checkpoint keys."""
    attention = local.self_attention.submodules
    norms = {
        name: RMSNorm
        for name, norm in vars(attention).items()
        if name.endswith("layernorm") and norm not in (None, IdentityOp)
    }
    attention = replace(attention, core_attention=CausalAttention, **norms)
    layer = replace(
        local,
        input_layernorm=RMSNorm,
        pre_mlp_layernorm=RMSNorm,
        self_attention=replace(local.self_attention, submodules=attention),
    )
    if getattr(local.mlp, "func", None) is not MoELayer:
        return layer
    keys = {old: new for old, new in local.sharded_state_dict_keys_map.items() if old != "pre_mlp_layernorm."}
    mlp = get_moe_module_spec_for_backend(_GroupedExperts(), config.num_moe_experts, config.moe_grouped_gemm)
    return replace(layer, mlp=mlp, sharded_state_dict_keys_map=keys)


class RMSNorm(nn.RMSNorm):
    """Megatron's own wrapper refuses sequence parallelism, which MoE training with TP requires."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class _GroupedExperts(LocalSpecProvider):
    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Any:
        if not moe_use_grouped_gemm:
            return super().grouped_mlp_modules(False)
        linears = GroupedMLPSubmodules(
            partial(GroupedLinear, split_dim=0), partial(GroupedLinear, split_dim=1)
        )
        return partial(TEGroupedMLP, submodules=linears)
