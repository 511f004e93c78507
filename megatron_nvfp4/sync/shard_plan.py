"""Decides which rank packs what, and checks that the ranks' shards add up to exactly the model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes
from megatron_nvfp4.models.weight_names import Weight, WeightId, WeightNames
from megatron_nvfp4.packing.modelopt import model_tensors
from megatron_nvfp4.recipe import BF16, PrecisionPlan
from megatron_nvfp4.trainer.quantize.apply import applied_to
from megatron_nvfp4.trainer.shards import WRONG_MODEL, Shard, local_shards
from megatron_nvfp4.trainer.sites import Model, language_models
from megatron_nvfp4.transfer.buckets import PackedWeight


@dataclass(frozen=True)
class ShardInfo:
    """What a rank tells the others about one of its shards."""

    weight: WeightId
    shape: tuple[int, ...]
    dim: int | None
    index: int
    count: int

    @classmethod
    def of(cls, shard: Shard) -> "ShardInfo":
        group = None if shard.dim is None else shard.group
        place = (0, 1) if group is None else (group.rank(), group.size())
        return cls(shard.weight, tuple(shard.tensors[0].shape), shard.dim, *place)


def _decisions(plan: PrecisionPlan) -> object:
    return dict(plan.items()), plan.cache_formats


def shards_to_send(model: Model, plan: PrecisionPlan, shapes: ModelShapes) -> list[Shard]:
    """This rank's, once the model has proved to be what the plan and the config describe."""
    applied = applied_to(model)
    if applied and _decisions(applied.numbered.plan) != _decisions(plan):
        raise InputError(
            f"The model runs recipe '{applied.numbered.plan.recipe.name}', which is not the plan given. "
            "Pass the plan that apply_recipe returned."
        )
    if plan.cache_formats and not applied:
        raise InputError("The plan quantizes kv_cache, and the model does not. Call apply_recipe first.")
    if plan.layout.layers != shapes.layout.layers:
        raise InputError(f"The plan and the Hugging Face config have different layers. {WRONG_MODEL}")
    names = WeightNames(shapes)
    tied = all(weight.id.role != "head" for weight in names)
    for chunk in language_models(model):
        if bool(chunk.share_embeddings_and_output_weights) != tied:
            raise InputError(f"The model and the config disagree on tie_word_embeddings. {WRONG_MODEL}")
    shards = local_shards(model, shapes)
    for shard in shards:
        dtype = torch.float32 if names[shard.weight].float32 else torch.bfloat16
        for tensor in shard.tensors:
            if tensor.dtype != dtype or type(tensor.data) is not torch.Tensor:
                raise InputError(
                    f"{shard.weight} is a {type(tensor.data).__name__} of {tensor.dtype}, and engines hold "
                    "plain BF16. Build the model in BF16, without FP8 or FP4 parameters."
                )
    return shards


def plan_blocks(
    shard_infos: Sequence[Sequence[ShardInfo]], plan: PrecisionPlan, shapes: ModelShapes
) -> list[PackedWeight]:
    """From all ranks' shards. Of a shard's replicas the lowest rank packs it, so rank 0 moves least."""
    owners: dict[WeightId, dict[int, int]] = defaultdict(dict)
    described: dict[WeightId, ShardInfo] = {}
    for rank, held in enumerate(shard_infos):
        for info in held:
            owners[info.weight].setdefault(info.index, rank)
            described[info.weight] = info
    names, needed = WeightNames(shapes), dict(model_tensors(shapes))
    blocks: list[PackedWeight] = []
    for weight in sorted(described, key=_order):
        info, first = described[weight], blocks[-1].matrices.stop if blocks else 0
        named = names[weight]
        _check_shape(info, named)
        if len(owners[weight]) != info.count:
            raise InputError(f"No rank holds all shards of {weight}. Build the sync on every rank.")
        precision = plan.precision(weight.layer or 0, named.module) if named.module else BF16
        blocks.append(
            PackedWeight(
                weight=weight,
                format=precision.numerics.weights,
                parts=named.parts,
                order=named.order,
                float32=named.float32,
                owners=tuple(owners[weight][index] for index in range(info.count)),
                shard_shape=info.shape,
                shard_dim=info.dim,
                matrices=range(first, first + len(weight.experts or [None])),
            )
        )
    _check_complete(blocks, needed, shapes.experts)
    return blocks


def _order(weight: WeightId) -> tuple[int, str, int]:
    return -1 if weight.layer is None else weight.layer, weight.role, (weight.experts or [0])[0]


def _check_shape(info: ShardInfo, weight: Weight) -> None:
    whole = list(info.shape)
    whole[info.dim or 0] *= info.count
    if weight.padded:
        whole[0] = min(whole[0], weight.shape[0])
    if tuple(whole) != weight.shape:
        raise InputError(
            f"{info.weight} has shape {tuple(whole)}, but the config gives {' + '.join(weight.parts)} "
            f"{weight.shape}. {WRONG_MODEL}"
        )


def _check_complete(blocks: list[PackedWeight], needed: dict[str, tuple[int, ...]], experts: int) -> None:
    covered: dict[str, list[int]] = defaultdict(list)
    for block in blocks:
        for name in block.parts:
            covered[name] += block.weight.experts or [0]
    for name in needed:
        if not covered[name]:
            raise InputError(
                f"No rank holds {name}, so an engine would keep its old one. Pass all of each rank's chunks. "
                f"{WRONG_MODEL}"
            )
        if EXPERT in name and covered[name] != list(range(experts)):
            raise InputError(f"The ranks hold {len(covered[name])} of {name}, not {experts}. {WRONG_MODEL}")
