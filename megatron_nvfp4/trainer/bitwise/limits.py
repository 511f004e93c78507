"""Refuses, by name, each model and setting whose logprobs a sampler could not repeat."""

from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor
from torch.nn.functional import silu

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.trainer.bitwise.batch import batch_of
from megatron_nvfp4.trainer.bitwise.gated_delta import has_known_steps, is_gated_delta
from megatron_nvfp4.trainer.bitwise.rotary import built_rotary
from megatron_nvfp4.trainer.sites import BuiltLinear, Model, configs_of, language_models, layers_of

_ATTENTIONS = SelfAttention | MLASelfAttention
# For each reason: fields of Megatron's config that must be off, and fields with the value that they need.
_SETTINGS: dict[str, tuple[str, dict[str, object]]] = {
    "splits sums between ranks": ("", {"moe_token_dispatcher_type": "alltoall"}),
    "makes a token depend on its batch or on chance": (
        "hidden_dropout attention_dropout moe_expert_capacity_factor moe_expert_rank_capacity_factor "
        "moe_input_jitter_eps moe_router_force_load_balancing moe_router_force_biased "
        "moe_router_padding_for_quantization",
        {},
    ),
    "computes outside the kernels that the sampler shares": (
        "batch_invariant_mode fp32_residual_connection fused_single_qkv_rope fused_residual_rmsnorm "
        "moe_router_fusion moe_shared_expert_overlap moe_paged_stash moe_use_grouped_tensor "
        "fine_grained_activation_offloading defer_embedding_wgrad_compute apply_query_key_layer_scaling "
        "moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size mla_down_proj_fusion "
        "gdn_pre_gated_delta_rule_fusion",
        {
            "params_dtype": torch.bfloat16,
            "attention_cp_layout": "zigzag",
            "linear_cp_mode": "headwise",
            "linear_cp_layout": "zigzag",
        },
    ),
    "is not part of the architectures that it covers": (
        "window_size attn_logit_softcapping qk_l2_norm no_rope_freq rotary_interleaved "
        "add_bias_linear glu_linear_offset activation_func_clamp_value activation_func_tanh_clamp_scale "
        "moe_num_hash_layers moe_latent_size moe_apply_probs_on_input moe_shortcut_connection "
        "apply_residual_connection_post_layernorm enable_mhc_connections wide_residual use_mup",
        {
            "normalization": "RMSNorm",
            "gated_linear_unit": True,
            "activation_func": silu,
            "softmax_type": "vanilla",
        },
    ),
}


def refuse_uncovered(model: Model) -> None:
    for config in configs_of(model):
        _refuse_settings(config)
    for chunk in language_models(model):
        if not isinstance(chunk, GPTModel):
            raise _refusal(f"a {type(chunk).__name__}", "Use a GPTModel")
        for layer in chunk.decoder.layers:
            if isinstance(layer.self_attention, _ATTENTIONS):
                built_rotary(chunk, layer.self_attention)
    for position, layer in layers_of(model):
        mlp: Any = layer.mlp
        heads: Any = layer.self_attention
        parts = [(mlp, MLP | MoELayer)]
        if not is_gated_delta(heads):
            parts.insert(0, (heads, _ATTENTIONS))
        elif not has_known_steps(heads):
            raise _refusal("the gated delta layers of this release of Megatron", "Use megatron-core 0.21")
        elif heads.conv1d.bias is not None:
            raise _refusal(f"the convolution's bias in {position}", "Use Megatron's own layer spec")
        if isinstance(mlp, MoELayer):
            parts += [(mlp.router, TopKRouter), (mlp.experts, TEGroupedMLP | SequentialMLP)]
        for part, covered in parts:
            if not isinstance(part, covered):
                raise _refusal(f"the {type(part).__name__} of {position}", "Use Megatron's own layer spec")


def refuse_quantized(site: BuiltLinear) -> None:
    if site.module == "attention.qkv" and site.linear.config.multi_latent_attention:
        raise _refusal(
            "a quantized latent attention, whose last weights are folded", "Keep attention.qkv in bf16"
        )


def refuse_hidden_tokens(chunk: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook. Our attention is causal and reads no mask, so a mask must hide no more."""
    mask = args[2] if len(args) > 2 else kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 4 or kwargs.get("packed_seq_params") is not None:
        return
    keys = own = torch.arange(mask.shape[3], device=mask.device)
    if mask.shape[2] not in (1, len(keys)):  # a context-parallel rank's queries
        own = batch_of(mask.shape[2], 1, None, chunk.pg_collection.cp, mask.device).positions
    hidden = mask.bool().expand(-1, -1, len(own), -1)
    if ((hidden & (keys < own[:, None])).any(3) & ~(hidden & (keys == own[:, None])).any(3)).any():
        raise _refusal(
            "an attention mask that hides earlier tokens", "Pad on the right, pass packed_seq_params"
        )


def _refuse_settings(config: Any) -> None:
    for reason, (off, needed) in _SETTINGS.items():
        wrong = [(name, "Turn it off") for name in off.split() if getattr(config, name, None)]
        wrong += [
            (name, f"Set it to {getattr(value, '__name__', value)}")
            for name, value in needed.items()
            if getattr(config, name, value) != value
        ]
        for name, remedy in wrong:
            raise _refusal(f"config.{name}={getattr(config, name)}, which {reason}", remedy)
    _refuse_other_attention(config)
    balancing = config.moe_router_load_balancing_type
    if "sinkhorn" in balancing or "quantile_balancing" in balancing:
        raise _refusal(f"routing by {balancing}, which makes a token depend on its batch", "Use a loss")
    if config.moe_router_score_function not in ("softmax", "sigmoid"):
        raise _refusal(f"router scores by {config.moe_router_score_function}", "Use softmax or sigmoid")
    if config.moe_router_dtype == "fp64":
        raise _refusal("config.moe_router_dtype=fp64", "Set it to fp32")


def _refuse_other_attention(config: Any) -> None:
    variant = getattr(config, "experimental_attention_variant", None)
    has_delta = variant in ("gdn", "gated_delta_net")
    if variant and not has_delta:
        raise _refusal(f"config.experimental_attention_variant={variant}", "Turn it off")
    # Otherwise the sync shifts each gain by one, and the sampler gets it with another rounding.
    if config.layernorm_zero_centered_gamma != has_delta:
        what = f"config.layernorm_zero_centered_gamma={config.layernorm_zero_centered_gamma}"
        raise _refusal(
            f"{what} in a model {'with' if has_delta else 'without'} gated delta layers",
            f"Set it to {has_delta}",
        )


def _refusal(what: str, remedy: str) -> InputError:
    return InputError(f"Bitwise mode does not cover {what}. {remedy}, or turn bitwise off.")
