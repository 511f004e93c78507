"""Megatron's layer specs, completed for machines without TransformerEngine."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megatron_nvfp4.trainer.build.attention import CausalAttention
from megatron_nvfp4.trainer.build.grouped import GroupedLinear
from megatron_nvfp4.trainer.build.latent_attention import with_latent_attention
from megatron_nvfp4.trainer.build.layers import RMSNorm


def block_spec(config: Any, vp_stage: int | None = None) -> Any:
    """The decoder's spec for this pipeline chunk, with RMSNorm and grouped experts."""
    plain = copy(config)
    plain.experimental_attention_variant = None  # Megatron's specs for those need TransformerEngine
    block = get_gpt_decoder_block_spec(plain, use_transformer_engine=HAVE_TE, vp_stage=vp_stage)
    layers = []
    for index, layer in enumerate(block.layer_specs, get_transformer_layer_offset(config, vp_stage)):
        parts = layer.submodules if HAVE_TE else portable_layer(layer.submodules, config)
        if config.multi_latent_attention:
            parts = with_latent_attention(parts, config)
        elif config.linear_attention_freq and config.linear_attention_freq[index]:
            from megatron_nvfp4.trainer.build.gated_delta import with_gated_delta  # not in older Megatrons

            parts = with_gated_delta(parts)
        layers.append(replace(layer, submodules=parts))
    return replace(block, layer_specs=layers, layer_norm=block.layer_norm if HAVE_TE else RMSNorm)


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
    if getattr(local.mlp, "func", getattr(local.mlp, "module", None)) is not MoELayer:
        return layer
    keys = {old: new for old, new in local.sharded_state_dict_keys_map.items() if old != "pre_mlp_layernorm."}
    mlp = _with_grouped_experts(local.mlp) if config.moe_grouped_gemm else local.mlp
    return replace(layer, mlp=mlp, sharded_state_dict_keys_map=keys)


def _with_grouped_experts(moe: Any) -> Any:
    """Older Megatrons describe a module by a `ModuleSpec`, and newer ones by a `partial`."""
    splits = {"linear_fc1": 0, "linear_fc2": 1}
    if hasattr(experts, "GroupedMLPSubmodules"):
        linears = {name: partial(GroupedLinear, split_dim=dim) for name, dim in splits.items()}
        grouped = partial(experts.TEGroupedMLP, submodules=experts.GroupedMLPSubmodules(**linears))
    else:
        linears = {name: ModuleSpec(GroupedLinear, {"split_dim": dim}) for name, dim in splits.items()}
        grouped = ModuleSpec(experts.TEGroupedMLP, submodules=MLPSubmodules(**linears))
    if isinstance(moe, ModuleSpec):
        return replace(moe, submodules=replace(moe.submodules, experts=grouped))
    return partial(moe, submodules=replace(moe.keywords["submodules"], experts=grouped))
