"""SGLang's modules, batch and KV cache, as `decoder` takes them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from sglang.srt.layers import dp_attention
from sglang.srt.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from sglang.srt.layers.moe.topk import capture_routed_experts_if_allowed
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_context import (
    get_kv_layers,
    get_req_to_token_pool,
    get_token_to_kv_pool,
)
from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from megatron_nvfp4.decoder.attention import Batch
from megatron_nvfp4.decoder.moe import Projection
from megatron_nvfp4.decoder.parallel import Group
from megatron_nvfp4.decoder.weights import attention_of
from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.numerics.bitwise.attention import Sequences, spans_of
from megatron_nvfp4.numerics.cache_rows import Slots
from megatron_nvfp4.packing.modules import PackedExperts
from megatron_nvfp4.serving.bitwise import EngineForward
from megatron_nvfp4.serving.sglang.bitwise.states import PoolStates
from megatron_nvfp4.serving.sglang.versions import place_of


def split_by_outputs(path: str, old: Any) -> nn.Module | None:
    """A linear whose sums tensor parallelism would split, cut the other way."""
    if not isinstance(old, RowParallelLinear) or place_of(old)[1] == 1:
        return None
    return ColumnParallelLinear(
        old.input_size, old.output_size, bias=old.bias is not None, params_dtype=old.params_dtype,
        quant_config=old.quant_config, prefix=path, parallel_group=old.parallel_group,
    )  # fmt: skip


class SGLangForward(EngineForward):
    def __init__(self, cache_formats: Mapping[int, CacheFormat], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._formats = cache_formats

    def hidden_states(
        self, input_ids: Tensor, positions: Tensor, forward_batch: Any, input_embeds: Tensor | None = None,
        *_: Any, **__: Any,
    ) -> Tensor:  # fmt: skip
        x = self.body.embed_tokens(input_ids) if input_embeds is None else input_embeds
        batch, own = forward_batch, None
        if len(x) and not batch.forward_mode.is_idle():
            slots = get_req_to_token_pool().req_to_token
            cache = partial(self._cache, KVWriteLoc(batch.out_cache_loc))
            rows = partial(_packed_rows, batch.out_cache_loc)
            # Qwen3.5 has three positions for a token, which differ only in images.
            positions = positions if positions.ndim == 1 else batch.positions
            sequences, states = _sequences(batch, slots), PoolStates(batch)
            own = Batch(positions, slots.shape[1], sequences, cache, self._formats, states, rows)
        if get_parallel().attn_dp_size > 1:
            return self.decoder.hidden_states(x, own, partial(_on_all_tokens, batch))
        return x if own is None else self.decoder.hidden_states(x, own)

    def logits(self, hidden: Tensor, head: Any, *_: Any, **__: Any) -> Tensor:
        return self.decoder.logits(hidden, head.weight)

    def group_of(self, module: Any) -> Group | None:
        if isinstance(module, LinearBase):
            return module.tp_group if place_of(module)[1] > 1 else None
        return get_parallel().tp_group if get_parallel().tp_size > 1 else None

    def packed_experts(self, block: Any) -> PackedExperts:
        return block.experts.quant_method.experts

    def note_routes(self, block: Any, chosen: Tensor) -> None:
        capture_routed_experts_if_allowed(block.topk.topk_config, block.topk.layer_id, chosen)

    def _cache(self, place: KVWriteLoc, layer: int, /, *new: Tensor) -> tuple[Tensor, ...]:
        cache, heads = get_kv_layers(), attention_of(self.body.layers[layer])
        if len(new) == 1:
            cache.layer(layer).store(heads.attn_mqa, place, new[0], new[0][..., : heads.kv_lora_rank])
            return (cache.read(layer).key(),)
        cache.layer(layer).store(heads.attn, place, *new)
        return cache.read(layer).key(), cache.read(layer).value()


def _packed_rows(lines: Tensor, layer: int, /, *_: int) -> Slots:
    return Slots(get_token_to_kv_pool().packed_rows(layer), lines)


def _sequences(batch: Any, slots: Tensor) -> Sequences:
    if batch.forward_mode.is_decode():
        queries, most = torch.ones_like(batch.seq_lens), 1
    else:
        queries, most = batch.extend_seq_lens.long(), int(max(batch.extend_seq_lens_cpu))
    spans = spans_of(queries.cumsum(0) - queries, queries, batch.req_pool_indices, batch.seq_lens)
    return Sequences(spans, most, slots=slots)


def _on_all_tokens(batch: Any, mlp: Projection, x: Tensor) -> Tensor:
    """Under data-parallel attention, ranks have their own tokens but share the MLPs."""
    everyone, out = dp_attention.get_global_dp_buffer(get_parallel().tp_group), torch.empty_like(x)
    dp_attention.dp_gather_replicate(everyone, x, batch)
    dp_attention.dp_scatter(out, mlp(everyone), batch)
    return out
