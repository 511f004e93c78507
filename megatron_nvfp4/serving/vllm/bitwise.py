"""Bitwise mode in vLLM. Its scheduler, KV cache, weights and random draws stay its own."""

from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.v1.worker.gpu.sample.sampler import Sampler

from megatron_nvfp4.decoder.attention import Batch
from megatron_nvfp4.decoder.parallel import Group
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.numerics.bitwise.attention import Sequences, spans_of
from megatron_nvfp4.numerics.bitwise.logprobs import log_softmax
from megatron_nvfp4.packing.modules import PackedExperts
from megatron_nvfp4.serving.bitwise import EngineForward, replace_linears
from megatron_nvfp4.targets.bitwise import vllm_attention, vllm_flags
from megatron_nvfp4.targets.settings import BITWISE_VARIABLE


def install(model: Any, shapes: ModelShapes, config: Any) -> None:
    """Before any weight is loaded."""
    _require_our_flags(config, shapes)
    replace_linears(model, _split_by_outputs)
    forward = VllmForward(
        model.model, shapes, config.model_config.hf_overrides or {}, get_tp_group().world_size
    )
    model.model.forward = forward.hidden_states
    # vLLM multiplies by the inverse, which rounds otherwise.
    model.logits_processor.scale, model.logits_processor._apply_head = 1.0, forward.logits
    _report_our_logprobs()


def _require_our_flags(config: Any, shapes: ModelShapes) -> None:
    compilation, backend = config.compilation_config, config.attention_config.backend
    graphs = CUDAGraphMode.NONE, CUDAGraphMode.FULL_DECODE_ONLY
    reads_its_batches = config.device_config.device_type == "cpu" or getattr(
        backend, "name", ""
    ) == vllm_attention(shapes)
    if (
        compilation.mode != CompilationMode.NONE
        or compilation.cudagraph_mode not in graphs
        or not reads_its_batches
    ):
        raise InputError(
            f"Bitwise mode needs {' '.join(vllm_flags(shapes))}. Add those, or unset {BITWISE_VARIABLE}."
        )


def _split_by_outputs(path: str, old: Any) -> nn.Module | None:
    """A linear whose sums tensor parallelism would split, cut the other way."""
    if not isinstance(old, RowParallelLinear) or old.tp_size == 1:
        return None
    return ColumnParallelLinear(
        old.input_size, old.output_size, bias=old.bias is not None, params_dtype=old.params_dtype,
        quant_config=old.quant_config, prefix=path,
    )  # fmt: skip


class VllmForward(EngineForward):
    def hidden_states(
        self, input_ids: Tensor, positions: Tensor, _: Any = None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        x = self.body.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        context, first = get_forward_context(), self._attention(0)
        if context.attn_metadata is None:  # vLLM measures its memory before there is a cache
            return self.decoder.hidden_states(x, None)
        described, stored = context.attn_metadata[first.layer_name], self._stored(0)
        (block_step, token_step), block_size = _steps(stored), stored.shape[2]
        within = torch.arange(block_size, dtype=torch.int32, device=x.device) * token_step
        starts = described.query_start_loc
        if hasattr(described, "seq_lens"):
            table, lengths = described.block_table, described.seq_lens
        else:  # latent attention describes its decoding sequences apart, and gives no lengths for the others
            table = torch.cat([part.block_table for part in (described.decode, described.prefill) if part])
            lengths = (positions[starts[1:] - 1] + 1) * (starts.diff() > 0)
        slots = (table[:, :, None] * block_step + within).flatten(1)
        spans = spans_of(starts[:-1], starts.diff(), torch.arange(len(lengths), device=x.device), lengths)
        # Rows that only fill a graph have no slot. Theirs go to the first block, which no sequence has.
        new = context.slot_mapping[first.layer_name][: len(x)].clamp(min=0)
        store = partial(self._cache, new // block_size, new % block_size)
        sequences = Sequences(spans, described.max_query_len, slots=slots)
        return self.decoder.hidden_states(x, Batch(positions, slots.shape[1], sequences, store))

    def logits(self, head: Any, hidden: Tensor, *_: Any) -> Tensor:
        return self.decoder.logits(hidden, head.weight)

    def group_of(self, module: Any) -> Group | None:
        return get_tp_group() if get_tp_group().world_size > 1 else None

    def packed_experts(self, block: Any) -> PackedExperts:
        return block.experts.routed_experts.quant_method.experts

    def note_routes(self, block: Any, chosen: Tensor) -> None:
        if capture := block.experts.router.capture_fn:
            capture(chosen)

    def _cache(self, blocks: Tensor, tokens: Tensor, layer: int, /, *new: Tensor) -> tuple[Tensor, ...]:
        stored = self._stored(layer)
        stored[blocks, :, tokens] = torch.cat(new, 2)
        (count, heads, size, width), (block_step, token_step) = stored.shape, _steps(stored)
        lines = (count - 1) * block_step + (size - 1) * token_step + 1
        return stored.as_strided((lines, heads, width), (width, stored.stride(1), 1)).chunk(len(new), 2)

    def _attention(self, layer: int) -> Any:
        heads = self.body.layers[layer].self_attn
        return heads.mla_attn.mla_attn if hasattr(heads, "mla_attn") else heads.attn

    def _stored(self, layer: int) -> Tensor:
        """A latent counts as one head."""
        cache = self._attention(layer).kv_cache
        return cache[:, None] if cache.ndim == 3 else cache


def _steps(stored: Tensor) -> tuple[int, int]:
    """A cache is [blocks, heads, tokens, key and value] in any layout. We count its memory in last axes."""
    return stored.stride(0) // stored.shape[3], stored.stride(2) // stored.shape[3]


@cache
def _report_our_logprobs() -> None:
    """vLLM draws from the same logits. The model cannot reach its sampler, so this changes the class."""
    stock = Sampler.__call__

    @wraps(stock)
    def sample(sampler: Any, logits: Tensor, batch: Any) -> Any:
        if (
            sampler.logprobs_mode != "processed_logprobs"
            or sampler.get_logprobs_dims(batch.idx_mapping_np) is None
        ):
            return stock(sampler, logits, batch)
        temperatures = sampler.sampling_states.temperature.gpu[batch.expanded_idx_mapping]
        logprobs = log_softmax(logits, temperatures.where(temperatures > 0, 1))
        output = stock(sampler, logits, batch)
        reported = output.logprobs_tensors
        ours = logprobs.gather(1, reported.logprob_token_ids.long())
        reported.logprobs.copy_(ours.where(reported.logprobs.isfinite(), reported.logprobs))
        return output

    Sampler.__call__ = sample
