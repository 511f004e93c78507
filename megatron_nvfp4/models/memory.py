"""Estimates a trainer's peak memory on one GPU, from a model's shapes alone."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.planning import cache_bytes, footprint, precision_of
from megatron_nvfp4.models.shapes import Linear, ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan

LOGITS_AT_ONCE = 2**25
_BYTES_FOR_A_LOGIT = 10
_WORKSPACE_BYTES = 64 * 2**20  # cuBLAS has one for the forward pass and one for the backward pass
# What NCCL holds for the group with one rank of an engine.
COMMUNICATOR_BYTES = 128 * 2**20
# The rest goes to CUDA's context, NCCL's buffers and gaps between allocations.
USABLE_SHARE = 0.92


@dataclass(frozen=True, kw_only=True)
class Workload:
    parallel: Parallelism
    ranks: int
    tokens: int
    """Of one microbatch, before tensor and context ranks divide it."""
    recompute: bool
    bitwise: bool = False
    adam: bool = True
    fused_adam: bool = False
    """TransformerEngine's. PyTorch's makes a float32 copy of one moment during its step."""
    distributed_optimizer: bool = True
    offloads_optimizer: bool = False
    trainable_layers: frozenset[int] | None = None
    frozen_copies: int = 0
    sync_bytes: int = 0
    bucket_bytes: int = 0
    """Of a sync to servers."""
    keeps_base: bool = False
    """Whether the sync keeps the last update's bytes on the GPU, to find what has changed."""
    base_on_host: bool = False
    """Whether it keeps them on the host, at least for a while."""
    sleeping_engine_bytes: int = 0
    engine_ranks: int = 0
    """Those on other GPUs that this rank sends to."""
    sampled_tokens: int = 0
    """That a sampler on the same GPU keeps at once. With 0 there is none."""
    samples_while_training: bool = False


@dataclass(frozen=True)
class ServerLayout:
    gpus: int = 1
    attention_groups: int = 1
    """Under data-parallel attention, each has its own sequences and its own copy of attention's weights."""

    @property
    def attention_gpus(self) -> int:
        return max(self.gpus // self.attention_groups, 1)


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest GPU."""

    weights: int
    gradients: int
    optimizer: int
    sampler_and_sync: int
    working: int
    """The most that sampling, a backward pass, the optimizer's step or a sync adds for a while."""
    transport: int
    """NCCL's buffers for the engines, which lie outside PyTorch's allocator."""

    sleeping_engine: int
    """What a server on the same GPU keeps while the trainer works."""
    host: int
    """Not on the GPU: what this rank keeps in host memory."""

    @property
    def parts(self) -> dict[str, int]:
        return {name: size for name, size in vars(self).items() if name != "host"}

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def allocated(self) -> int:
        """By PyTorch, in the trainer's process."""
        return self.state + self.sampler_and_sync + self.working

    @property
    def while_servers_sample(self) -> int:
        """What the trainer keeps when it has handed its GPU to a server."""
        return self.weights + self.optimizer + self.transport + _WORKSPACE_BYTES

    def __str__(self) -> str:
        parts = (f"{name.replace('_', ' ')} {size / 2**30:,.1f}" for name, size in self.parts.items() if size)
        return f"{self.total / 2**30:,.1f} GiB ({', '.join(parts)})"


@dataclass
class _Layer:
    dense: int = 0
    routed: int = 0
    """Parameters."""
    packed_dense: int = 0
    packed_routed: int = 0
    """Bytes of the quantized copies that live through an update."""
    served: int = 0
    served_attention: int = 0
    """Bytes that an engine holds, and those of them that it splits by heads."""
    row_parallel: int = 0
    """Parameters of the dense linears whose inputs tensor parallelism splits."""
    experts_last: int = 0
    """Bytes of the routed experts' second linears, as they are multiplied."""
    saved: float = 0
    """Bytes that a token leaves for the backward pass."""
    passing: float = 0
    """Bytes of a token's gradients that exist at once in the backward pass."""


class MemoryModel:
    def __init__(self, plan: PrecisionPlan, shapes: ModelShapes) -> None:
        count = shapes.formulas().count
        self._hidden, self._vocabulary = count("hidden"), count("vocab_size")
        self._chosen = count("get('num_experts_per_tok') or 1")
        self._tied = not any(linear.layer is None for linear in shapes.linears)
        self._packed_model = footprint(plan, shapes).packed_bytes
        # The inputs and outputs of a layer's two norms.
        self._layers = [_Layer(saved=8 * self._hidden) for _ in shapes.layer_names]
        self._cache_per_token, self._table = cache_bytes(plan, shapes), self._vocabulary * self._hidden
        self._cached_heads = (
            1 if count("get('kv_lora_rank') or 0", least=0) else count("key_width // head_size")
        )
        self._latent_projections = self._folded_copies = 0
        """Bytes that every GPU of an engine holds whole, and of SGLang's second copy of what it folds."""
        for linear in shapes.linears:
            if linear.layer is not None and not linear.mtp:
                self._add(self._layers[linear.layer], linear, plan)

    def engine_weights(self, server: ServerLayout) -> int:
        """On each of its GPUs."""
        # A group of attention's ranks has the embedding too.
        of_a_group = sum(layer.served_attention for layer in self._layers) + 2 * self._table
        shared_out = self._packed_model - of_a_group - self._latent_projections
        of_a_group += self._folded_copies
        return self._latent_projections + of_a_group // server.attention_gpus + shared_out // server.gpus

    def engine_cache(self, server: ServerLayout, tokens: int) -> int:
        """On each GPU that attends to these tokens. A head is never split, and a latent is one head."""
        return tokens * self._cache_per_token // min(server.attention_gpus, self._cached_heads)

    def trainer(self, work: Workload) -> Memory:
        stages = enumerate(pairwise(_stage_edges(len(self._layers), work.parallel)))
        return max((self._stage(work, stage, range(*ends)) for stage, ends in stages), key=lambda m: m.total)

    def _add(self, layer: _Layer, linear: Linear, plan: PrecisionPlan) -> None:
        precision, module = precision_of(plan, linear), str(linear.module)
        weights, activations = precision.numerics.weights, precision.numerics.activations
        packed = linear.copies * weights.nbytes(linear.rows, linear.columns) if weights else 0
        layer.served += (served := packed or 2 * linear.parameters)
        if linear.name.endswith((".q_a_proj", ".kv_a_proj_with_mqa")):
            self._latent_projections += served
        elif module.startswith("attention."):
            layer.served_attention += served
        if linear.name.endswith(".kv_b_proj"):
            self._folded_copies += served
        if linear.routed:
            layer.routed += linear.parameters
            layer.packed_routed += packed
            layer.experts_last += served * module.endswith(".fc2")
        else:
            layer.dense += linear.parameters
            layer.packed_dense += packed
            layer.row_parallel += linear.parameters * module.endswith((".proj", ".fc2"))
        if module.endswith(".fc2"):
            # For the whole MLP: both inputs, which may be quantized, and the gate's and up's outputs.
            rows = self._chosen if linear.routed else 1
            kept = (
                activations.nbytes(64, 64) / 64**2
                if activations and precision.backward == "dequantized"
                else 2
            )
            layer.saved += rows * (kept * (linear.rows + linear.columns) + 4 * linear.columns)
            layer.passing = max(layer.passing, rows * 4 * (linear.rows + linear.columns))
        elif not module.endswith((".fc1", ".proj")):
            # Four BF16 copies: as projected, normalised, rotated, and attention's result.
            layer.saved += 8 * linear.rows

    def _stage(self, work: Workload, stage: int, numbers: range) -> Memory:
        parallel, layers = work.parallel, [self._layers[number] for number in numbers]
        expert_ranks, is_last = parallel.expert * parallel.expert_tensor, stage == parallel.pipeline - 1
        tables = 1 if self._tied and parallel.pipeline == 1 else (stage == 0) + is_last
        dense = (sum(layer.dense for layer in layers) + tables * self._table) / parallel.tensor
        routed = sum(layer.routed for layer in layers) / expert_ranks
        held = dense + routed
        if work.trainable_layers is not None:
            trained = [self._layers[number] for number in numbers if number in work.trainable_layers]
            dense = sum(layer.dense for layer in trained) / parallel.tensor
            routed = sum(layer.routed for layer in trained) / expert_ranks
        optimized = dense + routed
        if work.distributed_optimizer:
            optimized = (dense * parallel.tensor + routed * expert_ranks) * parallel.pipeline / work.ranks

        backward = self._backward(work, stage, numbers)
        base = (
            (sum(layer.served for layer in layers) + 2 * tables * self._table)
            * parallel.pipeline
            // work.ranks
        )
        cache = work.sampled_tokens * self._cache_per_token
        on_gpu = 0 if work.offloads_optimizer else optimized
        training = max(backward, 4 * on_gpu * (work.adam and not work.fused_adam))
        staging = min(work.sync_bytes, self._packed_model)
        # A bucket exists packed and as a message, and so does the one before it while that travels.
        training = max(training, 2 * min(2 * work.bucket_bytes, base) - staging)
        # The host also gets the gradients. Megatron copies all weights there before it shards them, and the
        # measured peak has that copy beside the rest.
        offloaded = (16 * optimized + 4 * (dense + routed)) * work.offloads_optimizer
        return Memory(
            weights=round(2 * held * (1 + work.frozen_copies)),
            gradients=round(4 * (dense + routed)),
            optimizer=round((12 if work.adam else 4) * on_gpu),
            sampler_and_sync=self._packed_model * bool(work.sampled_tokens)
            + staging
            + base * work.keeps_base,
            working=_WORKSPACE_BYTES
            + round(training + cache if work.samples_while_training else max(training, cache)),
            transport=work.engine_ranks * COMMUNICATOR_BYTES,
            sleeping_engine=work.sleeping_engine_bytes,
            host=round(offloaded + base * work.base_on_host),
        )

    def _backward(self, work: Workload, stage: int, numbers: range) -> float:
        parallel, layers = work.parallel, [self._layers[number] for number in numbers]
        tokens, expert_ranks = (
            work.tokens / (parallel.tensor * parallel.context),
            parallel.expert * parallel.expert_tensor,
        )
        packed = sum(
            layer.packed_dense / parallel.tensor + layer.packed_routed / expert_ranks for layer in layers
        )
        first = min(work.trainable_layers or [0])
        with_graph = [self._layers[number] for number in numbers if number >= first]

        def for_backward(layer: _Layer) -> float:
            """In bitwise mode, each microbatch keeps the weights that it got from other ranks."""
            gathered = 2 * layer.row_parallel * (parallel.tensor > 1)
            exchanged = layer.experts_last / expert_ranks * (parallel.expert_tensor > 1)
            return tokens * layer.saved + (gathered + exchanged) * work.bitwise

        saved = sum(
            2 * self._hidden * tokens if work.recompute else for_backward(layer) for layer in with_graph
        )
        in_flight: float = parallel.pipeline - stage
        if parallel.virtual_stages:
            in_flight = parallel.pipeline + (parallel.pipeline - 1 - 2 * stage) / parallel.virtual_stages
        # A layer's weight gradients exist in BF16 before they are added to the float32 ones.
        peak = max(
            tokens * layer.passing + for_backward(layer) * work.recompute + 2 * layer.routed / expert_ranks
            for layer in layers or [_Layer()]
        )
        if stage == parallel.pipeline - 1:
            logits = min(LOGITS_AT_ONCE, work.tokens * self._vocabulary / parallel.context)
            head = 2 * self._table / parallel.tensor + _BYTES_FOR_A_LOGIT * logits
            peak = max(peak, head + 12 * self._hidden * tokens * parallel.tensor)
        return packed + saved * in_flight + peak


def _stage_edges(layers: int, parallel: Parallelism) -> list[int]:
    """As if a rank's virtual stages lay side by side."""
    sizes = [parallel.first_stage_layers, *[None] * (parallel.pipeline - 2), parallel.last_stage_layers]
    if parallel.pipeline == 1:
        return [0, layers]
    even = (layers - sum(filter(None, sizes))) / max(sizes.count(None), 1)
    return [
        min(layers, math.ceil(round(edge, 6)))
        for edge in accumulate((size or even for size in sizes), initial=0)
    ]
