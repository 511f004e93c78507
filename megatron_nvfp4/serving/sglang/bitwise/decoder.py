"""The forward of SGLang's Qwen and Granite MoE decoders, through the trainer's kernels.

SGLang fuses each residual sum into the next norm, and the rotation into its attention, so replacing
single modules would not give the trainer's roundings.
"""

from typing import Any

import torch
from sglang.srt.layers.moe.topk import StandardTopKOutput, capture_routed_experts_if_allowed
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_context import get_kv_layers, get_req_to_token_pool
from torch import Tensor

from megatron_nvfp4.numerics.bitwise import dense, rotary, router
from megatron_nvfp4.numerics.bitwise.attention import Sequences, attend, spans_of
from megatron_nvfp4.serving.sglang.methods import RecipeLinear


def decoder_forward(
    body: Any, input_ids: Tensor, positions: Tensor, batch: Any, input_embeds: Tensor | None = None, **_: Any
) -> Tensor:
    x = body.embed_tokens(input_ids) if input_embeds is None else input_embeds
    if not len(x):
        return x
    x, sequences = _scaled(x, body, "embedding_multiplier"), _sequences(batch)
    for layer in body.layers:
        branch = _attention(layer.self_attn, _norm(layer.input_layernorm, x), positions, batch, sequences)
        x = x + _scaled(branch, layer, "residual_multiplier")
        block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        branch = _sparse_block(block, _norm(layer.post_attention_layernorm, x))
        x = x + _scaled(branch, layer, "residual_multiplier")
    return _norm(body.norm, x)


def _sequences(batch: Any) -> Sequences:
    if batch.forward_mode.is_decode():
        queries, most = torch.ones_like(batch.seq_lens), 1
    else:
        queries, most = batch.extend_seq_lens.long(), int(max(batch.extend_seq_lens_cpu))
    spans = spans_of(queries.cumsum(0) - queries, queries, batch.req_pool_indices, batch.seq_lens)
    return Sequences(spans, most, slots=get_req_to_token_pool().req_to_token)


def _attention(heads: Any, x: Tensor, positions: Tensor, batch: Any, sequences: Sequences) -> Tensor:
    assert sequences.slots is not None
    fused = _linear(heads.qkv_proj, x).unflatten(1, (-1, heads.head_dim))
    query, key, value = fused.split([heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], 1)
    if hasattr(heads, "q_norm"):
        query, key = _norm(heads.q_norm, query), _norm(heads.k_norm, key)
    table = rotary.rotary_table(heads.rotary_emb.base, heads.head_dim, sequences.slots.shape[1], x.device)
    query, key = rotary.rotate(query, table, positions), rotary.rotate(key, table, positions)
    cache, index = get_kv_layers(), heads.attn.layer_id
    cache.layer(index).store(heads.attn, KVWriteLoc(batch.out_cache_loc), key, value)
    mixed = attend(query, cache.read(index).key(), cache.read(index).value(), sequences, heads.scaling)
    return _linear(heads.o_proj, mixed.flatten(1))


def _sparse_block(block: Any, x: Tensor) -> Tensor:
    choice = block.topk.topk_config
    logits = router.router_logits(x, block.gate.weight)
    chosen = router.top_experts(logits, choice.top_k)
    capture_routed_experts_if_allowed(choice, block.topk.layer_id, chosen)
    probs = router.expert_probs(logits, chosen, choice.renormalize)
    out = block.experts(x, StandardTopKOutput(probs, chosen, logits))
    if (shared := getattr(block, "shared_expert", None)) is None:
        return out
    own = _linear(shared.down_proj, dense.swiglu(_linear(shared.gate_up_proj, x)))
    return out + own * dense.sigmoid(dense.linear(x, block.shared_expert_gate.weight))


def _linear(module: Any, x: Tensor) -> Tensor:
    if isinstance(module.quant_method, RecipeLinear):
        return module.quant_method.apply(module, x, module.bias)
    return dense.linear(x, module.weight, module.bias)


def _norm(module: Any, x: Tensor) -> Tensor:
    return dense.rms_norm(x, module.weight, module.variance_epsilon)


def _scaled(x: Tensor, owner: Any, factor: str) -> Tensor:
    return x * getattr(owner, factor) if hasattr(owner, factor) else x
