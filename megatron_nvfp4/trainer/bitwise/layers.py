"""Sends every rounding of a Megatron decoder through `decoder` and its kernels.

As with quantized linears, a module keeps its identity, parameters and hooks, and gains a subclass.
"""

from functools import partial
from typing import Any

from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from megatron_nvfp4.decoder import moe
from megatron_nvfp4.decoder.spec import routing_of
from megatron_nvfp4.numerics.bitwise import dense, router
from megatron_nvfp4.numerics.experts import weighted_swiglu
from megatron_nvfp4.trainer.bitwise.attention import install_attention
from megatron_nvfp4.trainer.bitwise.gated_delta import is_gated_delta
from megatron_nvfp4.trainer.bitwise.limits import refuse_hidden_tokens
from megatron_nvfp4.trainer.bitwise.tensor_parallel import (
    WholeExpertRows,
    WholeRows,
    all_tokens,
    split_logprobs,
)
from megatron_nvfp4.trainer.overrides import extend
from megatron_nvfp4.trainer.sites import Model, language_models, split_of


def install(model: Model) -> None:
    """All but the products of the linears that recipes name, which are the back end's."""
    for chunk in language_models(model):
        chunk.register_forward_pre_hook(refuse_hidden_tokens, with_kwargs=True)
        install_attention(chunk)
        norms = [chunk.decoder.final_layernorm]
        for layer in chunk.decoder.layers:
            heads = layer.self_attention
            norms += [layer.input_layernorm, layer.pre_mlp_layernorm]
            norms += [getattr(heads, f"{name}_layernorm", None) for name in ("q", "k", "kv")]
            outputs = [heads.out_proj if is_gated_delta(heads) else heads.linear_proj]
            if isinstance(layer.mlp, MoELayer):
                extend(layer.mlp.router, _Router)
                extend(layer.mlp.token_dispatcher, _Dispatcher)
            routed = set(layer.mlp.experts.modules()) if isinstance(layer.mlp, MoELayer) else set()
            for module in layer.mlp.modules():
                if isinstance(module, MLP):
                    extend(module, _SharedExpert if isinstance(module, SharedExpertMLP) else _MLP)
                if isinstance(module, MLP | TEGroupedMLP):
                    outputs.append(module.linear_fc2)
            for linear in outputs:
                if split := split_of(linear):
                    extend(linear, WholeExpertRows if linear in routed else WholeRows)
                    linear.bitwise_group = split[1]
        for norm in norms:
            if hasattr(norm, "weight"):  # the others are absent, or fused into a linear
                extend(norm, _Norm)
        if chunk.post_process:
            extend(chunk.output_layer, _Head)
            chunk.vocab_parallel_cross_entropy = _cross_entropy


class _Norm:
    def forward(self: Any, x: Tensor) -> Tensor:
        return dense.rms_norm(x, self.weight, self.eps, getattr(self, "zero_centered_gamma", False))


class _MLP:
    def forward(self: Any, x: Tensor, per_token_scale: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
        if per_token_scale is None:
            return moe.mlp(x, *_projections(self)), None
        # One of `SequentialMLP`'s experts.
        return self.linear_fc2(weighted_swiglu(self.linear_fc1(x)[0], per_token_scale))


class _SharedExpert:
    def forward(self: Any, x: Tensor) -> Tensor:
        gate = self.gate_weight if self.use_shared_expert_gate else None
        return moe.shared_expert(x, *_projections(self), gate)


def _projections(mlp: Any) -> tuple[moe.Projection, moe.Projection]:
    return lambda x: mlp.linear_fc1(x)[0], lambda x: mlp.linear_fc2(x)[0]


class _Router:
    def gating(self: Any, x: Tensor) -> Tensor:
        return moe.router_logits(x, self.weight)

    def routing(self: Any, logits: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """Megatron replays our choice, and so supplies the gradient and its balancing losses."""
        rows, replay, chosen = logits.flatten(0, -2), self.router_replay, None
        # Megatron's own router normalizes sigmoids if it takes several.
        routing = routing_of(vars(self.config), getattr(self, "normalizes", self.topk > 1))
        route = partial(router.route, rows, routing, self.expert_bias)
        if replay:
            _, chosen = replay.get_replay_topk(
                rows, self.topk, None, None, lambda *_, **__: (None, route()[0])
            )
        chosen, probs = route(chosen)
        self.router_replay = _Replay(chosen)
        try:
            ordinary, routing_map = super().routing(logits, *args, **options)  # type: ignore[misc]
        finally:
            self.router_replay = replay
        return (ordinary - ordinary.detach()).scatter_add(1, chosen, probs), routing_map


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
    def _forward_impl(
        self: Any, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        if options["sequence_parallel"] or options["allreduce_dgrad"]:
            input = all_tokens(input, self.tp_group, options["sequence_parallel"])
        # The sampler rounds its logits to BF16, whatever type the host wants them in.
        return dense.linear(input, weight, bias).to(options.get("output_dtype") or input.dtype)


def _cross_entropy(logits: Tensor, labels: Tensor, group: Any) -> Tensor:
    """Hosts mark the positions that they leave out of the loss with negative labels."""
    return -split_logprobs(logits, labels.clamp(min=0), 1.0, group)
