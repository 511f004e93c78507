"""Finds a layer's parts in transformers' model or an engine's, which name their modules much alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_nvfp4.decoder.moe import Projection

# Takes hidden states, the chosen experts and their probabilities.
type Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Backend(Protocol):
    """How one sampler's modules compute."""

    def linear(self, module: Any) -> Projection: ...

    def output(self, module: Any) -> Projection:
        """For the last linear of an attention or an MLP, whose inputs are split under tensor parallelism."""

    def experts(self, block: Any) -> Experts: ...


@dataclass(frozen=True)
class Heads:
    """Norms, here and below, are modules: an engine may replace their parameters."""

    qkv: Projection
    query_norm: Any
    key_norm: Any
    output: Projection


@dataclass(frozen=True)
class LatentHeads:
    down: Projection
    """Gives the queries or their own latent, then the shared latent, then the rotated key."""
    query_norm: Any
    query_up: Projection | None
    latent_norm: Any
    up: Any
    output: Projection


@dataclass(frozen=True)
class LinearHeads:
    inputs: Projection
    """Gives queries, keys, values and the norm's gate."""
    gates: Projection
    """Gives each value head's strength of writing, and of forgetting."""
    module: Any
    """It has the convolution, the rates, their biases and the norm."""
    output: Projection


@dataclass(frozen=True)
class MLP:
    gate_and_up: Projection
    down: Projection


@dataclass(frozen=True)
class SparseBlock:
    router: Any
    experts: Experts
    shared: MLP | None
    shared_gate: Any | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Any
    heads: Heads | LatentHeads | LinearHeads
    mlp_norm: Any
    mlp: MLP | SparseBlock


def read_layer(layer: Any, backend: Backend) -> Layer:
    attention, block = attention_of(layer), _find(layer, "mlp", "block_sparse_moe")
    heads: Heads | LatentHeads | LinearHeads
    if hasattr(attention, "A_log"):
        heads = _linear_heads(attention, backend)
    elif hasattr(attention, "kv_b_proj"):
        heads = _latent_heads(attention, backend)
    else:
        heads = _heads(attention, backend)
    mlp = _sparse_block(block, backend) if hasattr(block, "experts") else _mlp(block, backend)
    return Layer(layer.input_layernorm, heads, layer.post_attention_layernorm, mlp)


def attention_of(layer: Any) -> Any:
    """Some of SGLang's layers hold the attention's parts themselves."""
    return _find(layer, "self_attn", "linear_attn") or layer


def _heads(module: Any, backend: Backend) -> Heads:
    qkv = _joined(module, backend, "qkv_proj", "q_proj", "k_proj", "v_proj")
    return Heads(qkv, _find(module, "q_norm"), _find(module, "k_norm"), backend.output(module.o_proj))


def _latent_heads(module: Any, backend: Backend) -> LatentHeads:
    query_up = _find(module, "q_b_proj")
    query = "q_proj" if query_up is None else "q_a_proj"
    fused = "fused_qkv_a_proj" if hasattr(module, "fused_qkv_a_proj") else "fused_qkv_a_proj_with_mqa"
    return LatentHeads(
        _joined(module, backend, fused, query, "kv_a_proj_with_mqa"),
        _find(module, "q_a_layernorm"),
        None if query_up is None else backend.linear(query_up),
        module.kv_a_layernorm,
        module.kv_b_proj,
        backend.output(module.o_proj),
    )


def _linear_heads(module: Any, backend: Backend) -> LinearHeads:
    return LinearHeads(
        _joined(module, backend, "in_proj_qkvz", "in_proj_qkv", "in_proj_z"),
        _joined(module, backend, "in_proj_ba", "in_proj_b", "in_proj_a"),
        module,
        backend.output(module.out_proj),
    )


def _sparse_block(block: Any, backend: Backend) -> SparseBlock:
    shared = _find(block, "shared_expert", "shared_experts")
    return SparseBlock(
        _find(block, "router", "gate"),
        backend.experts(block),
        None if shared is None else _mlp(shared, backend),
        _find(block, "shared_expert_gate"),
    )


def _mlp(module: Any, backend: Backend) -> MLP:
    gate_and_up = _joined(module, backend, "gate_up_proj", "gate_proj", "up_proj")
    return MLP(gate_and_up, backend.output(module.down_proj))


def _joined(owner: Any, backend: Backend, fused: str, *names: str) -> Projection:
    """Engines hold as one linear what transformers keeps apart."""
    if hasattr(owner, fused):
        return backend.linear(getattr(owner, fused))
    parts = [backend.linear(getattr(owner, name)) for name in names]
    return lambda x: torch.cat([part(x) for part in parts], -1)


def _find(owner: Any, *names: str) -> Any:
    return next((getattr(owner, name) for name in names if hasattr(owner, name)), None)
