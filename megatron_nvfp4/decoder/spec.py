"""What the forward pass must know of a model besides its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from megatron_nvfp4.decoder.gated_delta import DeltaHeads
from megatron_nvfp4.errors import Refusal
from megatron_nvfp4.models.architecture import Architecture
from megatron_nvfp4.numerics.bitwise.rotary import Rotary, yarn_magnitude, yarn_ramp
from megatron_nvfp4.numerics.bitwise.router import Routing


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    heads: int
    head_width: int
    """Of a query."""
    rotary: Rotary
    attention_scale: float
    gates_attention: bool
    delta_heads: DeltaHeads | None
    routing: Routing
    norm_epsilon: float
    zero_centered_norms: bool
    embedding_multiplier: float
    residual_multiplier: float
    logit_divisor: float

    @classmethod
    def of(cls, model: Architecture) -> "DecoderSpec":
        """From the settings that `train` builds Megatron's model with."""
        settings = model.transformer
        width, sharpening = settings["kv_channels"], 1.0
        if settings.get("multi_latent_attention"):
            width = settings["qk_head_dim"] + settings["qk_pos_emb_head_dim"]
            sharpening = yarn_magnitude(settings["rotary_scaling_factor"], settings["mscale_all_dim"]) ** 2
        return cls(
            heads=settings["num_attention_heads"],
            head_width=width,
            rotary=rotary_of(model.config, settings),
            attention_scale=sharpening * (settings.get("softmax_scale") or width**-0.5),
            gates_attention=bool(settings.get("attention_output_gate")),
            delta_heads=_delta_heads(model),
            routing=routing_of(settings, model.normalizes_weights),
            norm_epsilon=settings["layernorm_epsilon"],
            zero_centered_norms=bool(settings.get("layernorm_zero_centered_gamma")),
            embedding_multiplier=model.embedding_multiplier,
            residual_multiplier=model.residual_multiplier,
            logit_divisor=model.logit_divisor,
        )


def _delta_heads(model: Architecture) -> DeltaHeads | None:
    settings = model.transformer
    if settings.get("experimental_attention_variant") != "gdn":
        return None
    return DeltaHeads(
        settings["linear_key_head_dim"],
        settings["linear_value_head_dim"],
        settings["linear_num_value_heads"] // settings["linear_num_key_heads"],
        by_key_head=model.config.model_type == "qwen3_next",
    )


def routing_of(settings: Mapping[str, Any], normalizes_sigmoids: bool) -> Routing:
    """`settings` are fields of Megatron's config."""
    sigmoid = settings.get("moe_router_score_function") == "sigmoid"
    top_groups = settings.get("moe_router_group_topk")
    return Routing(
        top=settings["moe_router_topk"],
        normalizes=normalizes_sigmoids if sigmoid else not settings.get("moe_router_pre_softmax"),
        sigmoid=sigmoid,
        scale=float(settings.get("moe_router_topk_scaling_factor") or 1),
        groups=settings["moe_router_num_groups"] if top_groups else 1,
        top_groups=top_groups or 1,
    )


def rotary_of(config: Any, settings: Mapping[str, Any]) -> Rotary:
    """As transformers reads its `config`. `settings` are fields of Megatron's."""
    rope, latent = config.rope_parameters, bool(settings.get("multi_latent_attention"))
    width = settings["qk_pos_emb_head_dim" if latent else "kv_channels"] * rope.get(
        "partial_rotary_factor", 1
    )
    plain = Rotary(float(rope["rope_theta"]), int(width), interleaved=latent)
    if rope["rope_type"] == "default":
        return plain
    if rope["rope_type"] == "linear":
        return replace(plain, stretch=rope["factor"])
    if rope["rope_type"] != "yarn":
        cause = f"Bitwise mode does not cover rotary embeddings of the type {rope['rope_type']}"
        raise Refusal(cause, "Turn bitwise off")
    length = rope["original_max_position_embeddings"]
    stretch, magnitude = (
        rope["factor"] or config.max_position_embeddings / length,
        rope.get("attention_factor"),
    )
    if magnitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = yarn_magnitude(stretch, rope["mscale"]) / yarn_magnitude(stretch, rope["mscale_all_dim"])
    turns = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
    return replace(
        plain,
        stretch=stretch,
        ramp=yarn_ramp(plain.base, plain.width, length, *turns, rope.get("truncate", True)),
        magnitude=yarn_magnitude(stretch) if magnitude is None else magnitude,
    )
