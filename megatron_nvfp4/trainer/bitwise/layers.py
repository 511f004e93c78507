"""Sends every rounding of a Megatron decoder through `numerics.bitwise`.

As with quantized linears, a module keeps its identity, parameters and hooks, and gains a subclass.
"""

from itertools import pairwise
from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.bitwise import attention, dense, rotary, router
from megatron_nvfp4.numerics.bitwise.logprobs import token_logprobs
from megatron_nvfp4.numerics.experts import weighted_swiglu
from megatron_nvfp4.trainer.bitwise.limits import refuse_hidden_tokens
from megatron_nvfp4.trainer.overrides import extend
from megatron_nvfp4.trainer.sites import Model, language_models


def install(model: Model) -> None:
    """All but the linears that recipes name, which are the back end's."""
    for chunk in language_models(model):
        chunk.register_forward_pre_hook(refuse_hidden_tokens, with_kwargs=True)
        extend(chunk.rotary_pos_emb, _NoRotation)
        norms = [chunk.decoder.final_layernorm]
        for layer in chunk.decoder.layers:
            heads = layer.self_attention
            norms += [layer.input_layernorm, layer.pre_mlp_layernorm, heads.q_layernorm, heads.k_layernorm]
            extend(heads.core_attention, _Attention)
            heads.core_attention.bitwise_settings = chunk.rotary_base, chunk.config.softmax_scale
            if isinstance(layer.mlp, MoELayer):
                extend(layer.mlp.router, _Router)
                extend(layer.mlp.token_dispatcher, _Dispatcher)
            for module in layer.mlp.modules():
                if isinstance(module, MLP):
                    extend(module, _SharedExpert if isinstance(module, SharedExpertMLP) else _MLP)
        for norm in norms:
            if hasattr(norm, "weight"):  # the others are absent, or fused into a linear
                extend(norm, _Norm)
        if chunk.post_process:
            extend(chunk.output_layer, _Head)
            chunk.vocab_parallel_cross_entropy = _cross_entropy


class _Norm:
    def forward(self: Any, x: Tensor) -> Tensor:
        return dense.rms_norm(x, self.weight, self.eps)


class _NoRotation:
    """Megatron then hands queries and keys to the core attention as they are."""

    def forward(self, *_: Any, **__: Any) -> None:
        return None


class _Attention:
    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *_: Any,
        packed_seq_params: Any = None,
        **more: Any,
    ) -> Tensor:
        if more.get("attention_bias") is not None or len(key) != len(query):
            raise InputError("Bitwise mode covers neither an attention bias nor Megatron's own KV cache.")
        (base, scale), length, width = self.bitwise_settings, len(query), query.shape[-1]
        scale = scale or width**-0.5
        table = rotary.rotary_table(base, width, length, query.device)
        if query.ndim == 3:
            edges = _edges(packed_seq_params, length)
            positions = torch.cat([torch.arange(end - start) for start, end in pairwise(edges)]).to(
                query.device
            )
            query, key = (rotary.rotate(x, table, positions) for x in (query, key))
            return attention.attend_packed(query, key, value, edges, scale).flatten(1)
        count = query.shape[1]
        positions = torch.arange(length * count, device=query.device) // count
        query, key = (rotary.rotate(x.flatten(0, 1), table, positions) for x in (query, key))
        return attention.attend_padded(query, key, value.flatten(0, 1), count, scale).view(length, count, -1)


def _edges(packed: Any, rows: int) -> list[int]:
    """Padding counts as part of the sequence before it, or at the very end as one of its own."""
    starts = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
    return sorted({0, *starts.tolist(), rows})


class _MLP:
    def forward(self: Any, x: Tensor, per_token_scale: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
        hidden, _ = self.linear_fc1(x)
        if per_token_scale is None:
            return self.linear_fc2(dense.swiglu(hidden))
        return self.linear_fc2(weighted_swiglu(hidden, per_token_scale))  # one of `SequentialMLP`'s experts


class _SharedExpert:
    def forward(self: Any, x: Tensor) -> Tensor:
        out, _ = _MLP.forward(self, x)
        return out * dense.sigmoid(dense.linear(x, self.gate_weight)) if self.use_shared_expert_gate else out


class _Router:
    def gating(self: Any, x: Tensor) -> Tensor:
        return router.router_logits(x, self.weight)

    def routing(self: Any, logits: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """Megatron replays our choice, and so supplies the gradient and its balancing losses."""
        rows, replay = logits.flatten(0, -2), self.router_replay
        _, chosen = (
            replay.get_replay_topk(rows, self.topk, None, None, _top) if replay else _top(rows, self.topk)
        )
        self.router_replay = _Replay(chosen)
        try:
            ordinary, routing_map = super().routing(logits, *args, **options)  # type: ignore[misc]
        finally:
            self.router_replay = replay
        probs = router.expert_probs(rows, chosen.long(), not self.config.moe_router_pre_softmax)
        return (ordinary - ordinary.detach()).scatter_add(1, chosen.long(), probs), routing_map


def _top(logits: Tensor, count: int, *_: Any, **__: Any) -> tuple[None, Tensor]:
    return None, router.top_experts(logits, count)


class _Replay:
    def __init__(self, chosen: Tensor) -> None:
        self._chosen = chosen

    def get_replay_topk(self, scores: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return scores.gather(1, self._chosen), self._chosen


class _Dispatcher:
    def combine_postprocess(self: Any, results: Tensor) -> Tensor:
        self.probs = None  # as Megatron does, to free their graph
        return router.combine(results, self.routing_map).view(self.hidden_shape)


class _Head:
    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        # The sampler rounds its logits to BF16, whatever type the host wants them in.
        return dense.linear(input, weight, bias).to(options.get("output_dtype") or input.dtype)


def _cross_entropy(logits: Tensor, labels: Tensor, _: Any) -> Tensor:
    """Hosts mark the positions that they leave out of the loss with negative labels."""
    return -token_logprobs(logits, labels.clamp(min=0))
