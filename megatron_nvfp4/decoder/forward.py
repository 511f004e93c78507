"""A sampler's pass through the layers, with the roundings of Megatron's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from megatron_nvfp4.decoder import moe
from megatron_nvfp4.decoder.attention import Batch, HeadNorms, attention, gated
from megatron_nvfp4.decoder.gated_delta import DeltaWeights, gated_delta
from megatron_nvfp4.decoder.latent_attention import latent_attention
from megatron_nvfp4.decoder.spec import DecoderSpec
from megatron_nvfp4.decoder.weights import (
    MLP,
    Backend,
    Heads,
    LatentHeads,
    LinearHeads,
    SparseBlock,
    read_layer,
)
from megatron_nvfp4.numerics.bitwise import dense, operators
from megatron_nvfp4.numerics.bitwise.gated_delta import gated_norm
from megatron_nvfp4.numerics.bitwise.router import route

# Applies the second half of a layer to this rank's rows.
type AroundMLP = Callable[[moe.Projection, Tensor], Tensor]


class Decoder:
    def __init__(self, spec: DecoderSpec, body: Any, backend: Backend, ranks: int = 1) -> None:
        """`body` has the `layers` and the last `norm`. So many `ranks` share the attention's heads."""
        self._spec, self._heads = spec, spec.heads // ranks
        self._layers = [read_layer(layer, backend) for layer in body.layers]
        self._norm_settings = spec.norm_epsilon, spec.zero_centered_norms
        self._norms = [*(layer.attention_norm for layer in self._layers), body.norm]

    def hidden_states(
        self, embedded: Tensor, batch: Batch | None, around_mlp: AroundMLP = lambda mlp, x: mlp(x)
    ) -> Tensor:
        """Both are [rows, hidden]. Without a batch, this rank only helps with other ranks' MLPs."""
        x = _times(embedded, self._spec.embedding_multiplier)
        normal = self._norm(x, self._norms[0])
        for index, layer in enumerate(self._layers):
            if batch is not None:
                x, normal = self._add(x, self._attention(normal, layer.heads, batch, index), layer.mlp_norm)
            x, normal = self._add(
                x, around_mlp(partial(self._mlp, layer.mlp), normal), self._norms[index + 1]
            )
        return normal

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        logits, divisor = dense.linear(hidden, head), self._spec.logit_divisor
        return logits if divisor == 1 else logits / divisor

    def _attention(
        self, x: Tensor, heads: Heads | LatentHeads | LinearHeads, batch: Batch, layer: int
    ) -> Tensor:
        if isinstance(heads, LinearHeads):
            return self._linear_attention(x, heads, batch, layer)
        spec = self._spec
        settings = batch, layer, spec.rotary, spec.attention_scale
        if isinstance(heads, LatentHeads):
            sizes = [len(heads.latent_norm.weight), spec.rotary.width]
            down = heads.down(x)
            query, latent, key = down.split([down.shape[1] - sum(sizes), *sizes], 1)
            if heads.query_up is not None:
                query = heads.query_up(self._norm(query, heads.query_norm))
            query, latent = query.unflatten(1, (self._heads, -1)), self._norm(latent, heads.latent_norm)
            return heads.output(latent_attention(query, latent, key, heads.up.weight, *settings))
        fused, norms = heads.qkv(x).unflatten(1, (-1, spec.head_width)), None
        each = 2 if spec.gates_attention else 1  # a gate follows its query
        own, (key, value) = fused[:, : each * self._heads], fused[:, each * self._heads :].chunk(2, 1)
        if heads.query_norm is not None:
            norms = HeadNorms(heads.query_norm.weight, heads.key_norm.weight, *self._norm_settings)
        attended = attention(own[:, ::each], key, value, *settings, norms)
        return heads.output(gated(attended, own[:, 1::2]) if spec.gates_attention else attended)

    def _linear_attention(self, x: Tensor, heads: LinearHeads, batch: Batch, layer: int) -> Tensor:
        shape, module = self._spec.delta_heads, heads.module
        assert shape is not None
        x, gate, write, forget = shape.by_kind(heads.inputs(x), heads.gates(x))
        weights = DeltaWeights(module.conv1d.weight, module.A_log, module.dt_bias)
        mixed = gated_delta(x, write, forget, weights, shape, batch, layer)
        # SGLang holds this gain in the type that the config names.
        gain = module.norm.weight.bfloat16()
        return heads.output(gated_norm(mixed, gate, gain, self._spec.norm_epsilon).flatten(1))

    def _mlp(self, block: MLP | SparseBlock, x: Tensor) -> Tensor:
        if isinstance(block, MLP):
            return moe.mlp(x, block.gate_and_up, block.down)
        # Some engines widen the router's BF16 weights.
        logits = moe.router_logits(x, block.router.weight.bfloat16())
        bias = getattr(block.router, "e_score_correction_bias", None)
        out = block.experts(x, *route(logits, self._spec.routing, bias))
        if block.shared is None:
            return out
        gate = None if block.shared_gate is None else block.shared_gate.weight
        return out + moe.shared_expert(x, block.shared.gate_and_up, block.shared.down, gate)

    def _norm(self, x: Tensor, norm: Any) -> Tensor:
        return dense.rms_norm(x, norm.weight, *self._norm_settings)

    def _add(self, x: Tensor, branch: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
        """The residual stream with the branch, and its norm."""
        branch = _times(branch, self._spec.residual_multiplier)
        return operators.add_and_norm(x, branch, norm.weight, *self._norm_settings)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
