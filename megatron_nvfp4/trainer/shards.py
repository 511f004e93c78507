"""Which part of which weight this rank holds, and how shards relate to the canonical form."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.weight_names import RowOrder, Weight, WeightId, WeightNames
from megatron_nvfp4.packing.rows import join_shards, megatron_rows
from megatron_nvfp4.trainer.sites import Model, chunks_of, language_models, layers_of

WRONG_MODEL = "Give the config of the model that is being trained."
# Sequential experts are numbered modules, and grouped ones numbered parameters.
_EXPERT_NUMBER = re.compile(r"local_experts\.\d+\.|(?<=\.weight)\d+$|(?<=\.bias)\d+$")
_ROUTER_CORRECTION = "router.expert_bias"
# Settings under which gate and up alternate in blocks of so many rows.
_GLU_BLOCKS = {
    "routed_experts.fc1": "moe_mlp_glu_interleave_size",
    "shared_experts.fc1": "moe_shared_expert_glu_interleave_size",
}


@dataclass(frozen=True)
class Origin:
    """Rows of a module's tensor, plus `offset`. It goes by name, since casting a model replaces buffers."""

    owner: nn.Module
    attribute: str
    rows: slice = slice(None)
    offset: int = 0

    def read(self) -> Tensor:
        values = getattr(self.owner, self.attribute).data[self.rows]
        return values.float() + self.offset if self.offset else values

    def write(self, values: Tensor) -> None:
        getattr(self.owner, self.attribute).data[self.rows] = values.float() - self.offset


@dataclass(frozen=True)
class Shard:
    """`tensors` has one entry, or one for each of `weight.experts`; `linears` are their owners, if any."""

    weight: WeightId
    tensors: list[Tensor]
    linears: list[nn.Module]
    # The dimension, counted from the end, that `group` splits.
    dim: int | None
    group: dist.ProcessGroup | None
    order: RowOrder | None
    origin: Origin | None = None
    """Set where Megatron holds the weight in another form, of which `tensors` is a converted copy."""

    def refresh(self) -> None:
        """Call it before reading `tensors`, once the parameters may have changed."""
        if self.origin:
            self.tensors[0].copy_(self.origin.read())

    def assign(self, index: int, canonical: Tensor) -> None:
        """Sets the model's weight, or that of its `index`-th local expert."""
        if self.origin:
            self.origin.write(self.cut(canonical))
        else:
            self.tensors[index].copy_(self.cut(canonical))

    def join(self, parts: list[Tensor]) -> Tensor:
        """The canonical form, from each rank's values, codes or scales. Vocabulary padding stays."""
        return join_shards(parts, self.dim, self.order)

    def cut(self, canonical: Tensor) -> Tensor:
        """This rank's part of one canonical tensor: the inverse of `join`."""
        rank, ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        if (rows := megatron_rows(self.order, ranks, canonical.device)) is not None:
            return canonical[rows.argsort().chunk(ranks)[rank]]
        return canonical.chunk(ranks, self.dim or 0)[rank]


def local_shards(model: Model, shapes: ModelShapes) -> list[Shard]:
    """Every weight on this rank, once, in the same order on ranks that hold the same layers."""
    names, first = WeightNames(shapes), language_models(model)[0]
    held: dict[tuple[WeightId, str], list[Origin]] = defaultdict(list)
    for layer, path, owner in _parameters(model, len(shapes.layer_names)):
        if not (weights := names.at(layer, _EXPERT_NUMBER.sub("", path))):
            raise InputError(
                f"The model has {WeightId(path, layer)}, and the Hugging Face config has not. {WRONG_MODEL}"
            )
        attribute = path.rpartition(".")[2]
        for weight, rows in zip(weights, _shares(weights, len(getattr(owner, attribute))), strict=True):
            offset = weight.offset(first.config.layernorm_zero_centered_gamma)
            held[weight.id, "" if weight.routed else path].append(Origin(owner, attribute, rows, offset))
    return [_shard(names[weight], origins, first) for (weight, _), origins in held.items()]


def router_corrections(model: Model) -> list[Tensor]:
    """The only weights that are not parameters."""
    buffers = (buffer for chunk in chunks_of(model) for buffer in chunk.named_buffers())
    return [buffer for name, buffer in buffers if name.endswith(_ROUTER_CORRECTION)]


def _parameters(model: Model, hf_layers: int) -> Iterator[tuple[int | None, str, nn.Module]]:
    """Each one's Hugging Face layer, its path within that layer or else the model, and its module."""
    seen: set[Tensor] = set()
    # `HybridModel` may give a layer's attention and its MLP a place each.
    places = 2 if language_models(model)[0].config.num_layers == 2 * hf_layers else 1
    layers = [(position.index // places, layer) for position, layer in layers_of(model) if not position.mtp]
    for layer, scope in [*layers, *((None, chunk) for chunk in language_models(model))]:
        buffers = [pair for pair in scope.named_buffers() if pair[0].endswith(_ROUTER_CORRECTION)]
        for path, tensor in [*scope.named_parameters(), *buffers]:
            if tensor not in seen and not path.startswith("mtp."):
                seen.add(tensor)
                yield layer, path, scope.get_submodule(path.rpartition(".")[0])


def _shares(weights: list[Weight], rows: int) -> list[slice]:
    if len(weights) == 1:
        return [slice(None)]
    ends = list(accumulate(weight.shape[0] for weight in weights))
    return [slice(start * rows // ends[-1], stop * rows // ends[-1]) for start, stop in pairwise([0, *ends])]


def _shard(weight: Weight, held: list[Origin], chunk: Any) -> Shard:
    groups, experts, origin = chunk.pg_collection, None, None
    tensors = [getattr(one.owner, one.attribute) for one in held]
    if weight.routed:
        first = groups.ep.rank() * len(tensors)
        experts = range(first, first + len(tensors))
    elif weight.float32 or held[0].offset or held[0].rows != slice(None):
        origin = held[0]
        tensors = [
            origin.read().to(torch.float32 if weight.float32 else chunk.config.params_dtype, copy=True)
        ]
    # Shapes tell what is split: Megatron's own marks are missing on biases, and set on replicated linears.
    group, local = groups.expt_tp if weight.routed else groups.tp, tensors[0].shape
    split = [
        dim
        for dim, (size, whole) in enumerate(zip(local, weight.shape, strict=False))
        if group.size() > 1 and (size * group.size() == whole or (weight.padded and dim == 0))
    ]
    linears = list(dict.fromkeys(one.owner for one in held)) if weight.module else []
    dim, order = (split or [0])[0] - len(local), weight.order
    if order and (
        size := getattr(chunk.config, _GLU_BLOCKS.get(weight.id.role.removesuffix("_bias"), ""), 0)
    ):
        order = replace(order, megatron_groups=order.pieces[0] // size)
    named = replace(weight.id, experts=experts)
    return Shard(named, tensors, linears, dim, group if split else None, order, origin)
