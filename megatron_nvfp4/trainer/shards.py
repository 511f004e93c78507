"""Which part of which weight this rank holds, and how shards relate to the canonical form."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.weight_names import RowOrder, Weight, WeightId, WeightNames
from megatron_nvfp4.packing.rows import join_shards, megatron_rows
from megatron_nvfp4.trainer.sites import Model, language_models, layers_of

WRONG_MODEL = "Give the config of the model that is being trained."
# Sequential experts are numbered modules, and grouped ones numbered parameters.
_EXPERT_NUMBER = re.compile(r"local_experts\.\d+\.|(?<=\.weight)\d+$|(?<=\.bias)\d+$")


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
    """Every parameter on this rank, once, in the same order on ranks that hold the same layers."""
    names, groups = WeightNames(shapes), language_models(model)[0].pg_collection
    held: dict[tuple[WeightId, str], list[tuple[nn.Module, Tensor]]] = defaultdict(list)
    for layer, path, owner, tensor in _parameters(model):
        if not (weight := names.at(layer, _EXPERT_NUMBER.sub("", path))):
            raise InputError(
                f"The model has {WeightId(path, layer)}, and the Hugging Face config has not. {WRONG_MODEL}"
            )
        held[weight.id, "" if weight.routed else path].append((owner, tensor))
    return [_shard(names[weight], tensors, groups) for (weight, _), tensors in held.items()]


def _parameters(model: Model) -> Iterator[tuple[int | None, str, nn.Module, Tensor]]:
    seen: set[Tensor] = set()
    layers = [(position.index, layer) for position, layer in layers_of(model) if not position.mtp]
    for layer, scope in [*layers, *((None, chunk) for chunk in language_models(model))]:
        for path, tensor in scope.named_parameters():
            if tensor not in seen and not path.startswith("mtp."):
                seen.add(tensor)
                yield layer, path, scope.get_submodule(path.rpartition(".")[0]), tensor


def _shard(weight: Weight, held: list[tuple[nn.Module, Tensor]], groups: Any) -> Shard:
    tensors, experts = [tensor for _, tensor in held], None
    if weight.routed:
        first = groups.ep.rank() * len(tensors)
        experts = range(first, first + len(tensors))
    # Shapes tell what is split: Megatron's own marks are missing on biases, and set on replicated linears.
    group, local = groups.expt_tp if weight.routed else groups.tp, tensors[0].shape
    split = [
        dim
        for dim, (size, whole) in enumerate(zip(local, weight.shape, strict=False))
        if group.size() > 1 and (size * group.size() == whole or (weight.padded and dim == 0))
    ]
    linears = list(dict.fromkeys(owner for owner, _ in held)) if weight.module else []
    dim = (split or [0])[0] - len(local)
    return Shard(
        replace(weight.id, experts=experts), tensors, linears, dim, group if split else None, weight.order
    )
