"""Tells which rotary embedding a built Megatron model has."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.models.common.embeddings import YarnRotaryEmbedding

from megatron_nvfp4.decoder.spec import rotary_of
from megatron_nvfp4.errors import Refusal
from megatron_nvfp4.numerics.bitwise.rotary import Rotary, yarn_ramp


def built_rotary(chunk: Any, attention: Any) -> Rotary:
    """Refuses one whose angles are not those of its description."""
    latent = chunk.config.multi_latent_attention
    module = getattr(attention if latent else chunk, "rotary_pos_emb", None)
    if module is None or not (latent or chunk.position_embedding_type in ("rope", "yarn")):
        raise _refusal(f"position embeddings of the type {chunk.position_embedding_type}")
    result = module.get_emb(2)
    angles, magnitude = result if isinstance(result, tuple) else (result, 1.0)
    speeds = angles[1].flatten().chunk(2)[0].cpu()
    if hasattr(chunk, "hf_config"):
        rotary = rotary_of(chunk.hf_config, vars(chunk.config))
    else:
        base = float(chunk.config.rotary_base if latent else chunk.rotary_base)
        magnitude = magnitude if latent else getattr(attention, "_yarn_concentration_factor", 1.0)
        stretch = module.seq_len_interpolation_factor or 1.0
        rotary = Rotary(base, 2 * len(speeds), stretch, magnitude=magnitude, interleaved=latent)
        if isinstance(module, YarnRotaryEmbedding):
            turns = module.beta_fast, module.beta_slow, module.correction_range_round_to_int
            ramp = yarn_ramp(base, rotary.width, module.original_max_position_embeddings, *turns)
            rotary = replace(rotary, stretch=module.scaling_factor, ramp=ramp)
    if rotary.width != 2 * len(speeds) or not torch.allclose(speeds, rotary.speeds(), rtol=1e-4, atol=0):
        raise _refusal("rotary embeddings with other scaling than linear or YaRN")
    return rotary


def _refusal(what: str) -> Refusal:
    return Refusal(f"Bitwise mode does not cover {what}", "Turn bitwise off")
