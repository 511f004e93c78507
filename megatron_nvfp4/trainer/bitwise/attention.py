"""Sends Megatron's attention, with grouped queries, a latent or the delta rule, through `decoder`."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from torch import Tensor

from megatron_nvfp4.decoder.attention import attention, gated
from megatron_nvfp4.decoder.latent_attention import latent_attention
from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.trainer.bitwise.batch import batch_of, refuse_extra_inputs
from megatron_nvfp4.trainer.bitwise.gated_delta import install_gated_delta, is_gated_delta
from megatron_nvfp4.trainer.bitwise.rotary import built_rotary
from megatron_nvfp4.trainer.bitwise.tensor_parallel import all_columns, all_tokens
from megatron_nvfp4.trainer.overrides import extend


def install_attention(chunk: Any) -> None:
    config = chunk.config
    for heads in (layer.self_attention for layer in chunk.decoder.layers):
        if is_gated_delta(heads):
            install_gated_delta(heads)
            continue
        rotary, context = built_rotary(chunk, heads), heads.pg_collection.cp
        if config.multi_latent_attention:
            extend(heads, _LatentAttention)
            extend(heads.linear_kv_up_proj, _Folded)
            heads.bitwise_settings = rotary, heads.softmax_scale, context
        else:
            if config.attention_output_gate:
                extend(heads, _OutputGate)
            extend(heads.core_attention, _CoreAttention)
            scale = config.softmax_scale or config.kv_channels**-0.5
            heads.core_attention.bitwise_settings = rotary, scale, context
    if not config.multi_latent_attention:
        extend(chunk.rotary_pos_emb, _NoRotation)


class _NoRotation:
    """Megatron then hands queries and keys to the core attention as they are."""

    def forward(self, *_: Any, **__: Any) -> tuple[None, float] | None:
        return (None, 1.0) if isinstance(self, YarnRotaryEmbedding) else None


class _OutputGate:
    def _apply_output_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated(x, gate)


class _CoreAttention:
    cache_format: CacheFormat | None = None

    def forward(
        self: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any,
        packed_seq_params: Any = None, **more: Any,
    ) -> Tensor:  # fmt: skip
        refuse_extra_inputs(more.get("attention_bias"), key if len(key) != len(query) else None)
        (rotary, scale, context), count = self.bitwise_settings, query.shape[1] if query.ndim == 4 else 1
        batch = batch_of(len(query), count, packed_seq_params, context, query.device)
        if self.cache_format:
            batch = replace(batch, formats={0: self.cache_format})
        rows = [x.flatten(0, -3) for x in (query, key, value)]
        return attention(rows[0], rows[1], rows[2], batch, 0, rotary, scale).view(*query.shape[:-2], -1)


class _LatentAttention:
    def forward(
        self: Any, x: Tensor, *_: Any, packed_seq_params: Any = None, **more: Any
    ) -> tuple[Tensor, None]:
        refuse_extra_inputs(more.get("attention_bias"), more.get("inference_context"))
        config, group, (rotary, scale, context) = self.config, self.pg_collection.tp, self.bitwise_settings

        def down(linear: Any, width: int) -> Tensor:
            out, _ = linear(x)
            return out if out.shape[-1] == width else all_columns(out, group, config.sequence_parallel)

        if config.q_lora_rank:
            query, _ = self.linear_q_up_proj(
                self.q_layernorm(down(self.linear_q_down_proj, config.q_lora_rank))
            )
        else:
            query, _ = self.linear_q_proj(x)
        sizes = [config.kv_lora_rank, rotary.width]
        latent, key = down(self.linear_kv_down_proj, sum(sizes)).split(sizes, -1)
        latent, up = self.linear_kv_up_proj(self.kv_layernorm(latent))
        both = all_tokens(torch.cat([latent, key], -1), group, config.sequence_parallel)
        latent, key = both.flatten(0, 1).split(sizes, 1)
        batch = batch_of(len(query), query.shape[1], packed_seq_params, context, x.device)
        rows = query.reshape(len(latent), self.num_attention_heads_per_partition, -1)
        mixed = latent_attention(rows, latent, key, up, batch, 0, rotary, scale)
        return self.linear_proj(mixed.view(*query.shape[:2], -1))


class _Folded:
    """Gives its input, after any norm of its own, and its weight. It is called so that its hooks run."""

    def forward(self: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        fused = hasattr(self, "layer_norm_weight")
        return dense.rms_norm(x, self.layer_norm_weight, self.eps) if fused else x, self.weight
