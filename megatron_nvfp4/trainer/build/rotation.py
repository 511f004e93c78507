"""Gives Megatron's rotary embeddings the frequencies and the factor of a config's RoPE scaling."""

from typing import Any

from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.transformer.attention import Attention
from torch import Tensor

from megatron_nvfp4.sampler.skeleton import skeleton
from megatron_nvfp4.trainer.ranks import current_device


def match_rotation(chunk: Any, config: Any) -> None:
    """Both come from transformers, which knows more scalings and more of their options than Megatron."""
    chunk.hf_config = config  # bitwise mode makes its own table from it
    rope, latent = config.rope_parameters, chunk.config.multi_latent_attention
    if not latent and rope["rope_type"] == "default" and rope.get("partial_rotary_factor", 1) == 1:
        return
    theirs = type(skeleton(config).model.rotary_emb)(config)
    frequencies, factor = theirs.inv_freq.data.to(current_device()), float(theirs.attention_scaling)
    for module in list(chunk.modules()):
        if not latent and isinstance(module, Attention):
            module._yarn_concentration_factor = factor  # its settings cannot express every factor
        if rotary := getattr(module, "rotary_pos_emb", None):
            if latent:
                rotary = module.rotary_pos_emb = _WithFactor(factor, rotary.cp_group)
            rotary.inv_freq = frequencies


class _WithFactor(RotaryEmbedding):
    """Answers as Megatron's YaRN embedding does."""

    def __init__(self, factor: float, cp_group: Any) -> None:
        super().__init__(2, 1.0, use_cpu_initialization=True, cp_group=cp_group)
        self.factor = factor

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, float]:
        return super().forward(*args, **kwargs), self.factor
