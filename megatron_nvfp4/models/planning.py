"""A recipe applied to a model's shapes: the plan, its size, and whether its blocks stay whole."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.shapes import Linear, ModelShapes, ModelSource, describe_model
from megatron_nvfp4.recipe import BF16, Precision, PrecisionPlan, Recipe, load_recipe, resolve


def plan_model(recipe: str | os.PathLike[str] | Recipe, model: ModelSource) -> PrecisionPlan:
    """The plan for a Hugging Face id, folder, config.json or config dict. Refuses widths that cut a block."""
    loaded = load_recipe(recipe)
    shapes = describe_model(model)
    plan = resolve(loaded, shapes.layout)
    for linear, precision in quantized_linears(plan, shapes):
        if cut := _cut_block(linear, precision, 1):
            raise InputError(
                f"{linear.name_of(0)} cannot be {precision.format}: {cut}. "
                f"Use a model with such widths, or keep {linear.module} in bf16."
            )
    return plan


def precision_of(plan: PrecisionPlan, linear: Linear) -> Precision:
    site = linear.site
    if site is None or (site.mtp and site.layer >= len(plan.layout.mtp_layers)):  # the model left it unbuilt
        return BF16
    return plan.precision(site.layer, site.module, mtp=site.mtp)


def quantized_linears(plan: PrecisionPlan, shapes: ModelShapes) -> Iterator[tuple[Linear, Precision]]:
    pairs = ((linear, precision_of(plan, linear)) for linear in shapes.linears)
    return (pair for pair in pairs if pair[1].quantized)


@dataclass(frozen=True)
class Footprint:
    """The language model without its MTP layers."""

    parameters: int
    quantized_parameters: int
    bf16_bytes: int
    packed_bytes: int


def footprint(plan: PrecisionPlan, shapes: ModelShapes) -> Footprint:
    quantized = packed = 0
    for linear, precision in quantized_linears(plan, shapes):
        if not linear.mtp and (fmt := precision.numerics.weights):
            quantized += linear.weights
            packed += linear.copies * fmt.nbytes(linear.rows, linear.columns)
    total, more = shapes.parameters, 0
    for tensor in shapes.tensors:
        width = 4 if shapes.family.type_of(tensor.name) == "float32" else 2
        more += 0 if tensor.mtp else math.prod(tensor.shape) * (width - 2 * (not tensor.buffer))
    return Footprint(total, quantized, 2 * total + more, 2 * (total - quantized) + packed + more)


def cache_bytes(plan: PrecisionPlan | None, shapes: ModelShapes) -> int:
    """What the KV cache holds for one token, over all layers. Without a plan, in BF16."""
    total = 0
    for linear in shapes.linears:
        if linear.mtp or linear.layer is None:
            continue
        fmt = plan.cache_formats.get(linear.layer) if plan else None
        if fmt and linear.name.endswith(".k_proj"):
            width = head_width(shapes)
            total += linear.rows // width * fmt.row_bytes(width)
        elif linear.name.endswith((".kv_a_proj_with_mqa", *(() if fmt else (".k_proj", ".v_proj")))):
            total += 2 * linear.rows
    return total


def head_width(shapes: ModelShapes) -> int:
    return shapes.formulas().count("head_size")


def sharding_problems(plan: PrecisionPlan, shapes: ModelShapes, parallelism: Parallelism) -> list[str]:
    """Why this layout cannot keep every block of the plan whole; empty if it can."""
    problems = {}
    if shapes.experts % parallelism.expert:
        problems["experts"] = f"{shapes.experts} experts do not divide among {parallelism.expert} ranks."
    if parallelism.pipeline > len(shapes.layer_names):
        problems["layers"] = f"{len(shapes.layer_names)} layers cannot fill {parallelism.pipeline} stages."
    cuts = [f"{cut}. Split it over fewer ranks." for cut in cut_blocks(plan, shapes, parallelism)]
    return [*problems.values(), *cuts]


def cut_blocks(plan: PrecisionPlan, shapes: ModelShapes, parallelism: Parallelism) -> list[str]:
    """A sentence for each module of which this layout would cut a block in two."""
    cuts = {}
    for linear, precision in quantized_linears(plan, shapes):
        ranks = parallelism.expert_tensor if linear.routed else parallelism.tensor
        if cut := _cut_block(linear, precision, ranks):
            cuts[linear.module] = f"{linear.module}: {cut}"
    return list(cuts.values())


def sharding_cautions(plan: PrecisionPlan, parallelism: Parallelism) -> list[str]:
    """Where blocks may be whole but outer scales cover one shard, so that the bytes depend on the layout."""
    groups = dict.fromkeys(site.group for site, precision in plan.items() if precision.format == "nvfp4")
    ranks = {g: parallelism.expert_tensor if g == "routed_experts" else parallelism.tensor for g in groups}
    return [
        f"{group} are split over {count} ranks, so TransformerEngine takes each outer scale over one shard, "
        "and an engine that keeps them whole computes other bytes."
        for group, count in ranks.items()
        if count > 1
    ]


def _cut_block(linear: Linear, precision: Precision, ranks: int) -> str | None:
    """Tensor parallelism splits the inputs of a block's second linear, and the outputs of its first."""
    splits_inputs = str(linear.module).endswith((".fc2", ".proj"))
    fmt = precision.numerics.weights
    assert fmt is not None
    for side, width, parts, block in (
        ("input", linear.columns, ranks if splits_inputs else 1, fmt.block_size),
        ("output", linear.rows, 1 if splits_inputs else ranks, fmt.block_rows),
    ):
        if width % (parts * block):
            shard = f" over {parts} ranks gives {width / parts:g}, which" if parts > 1 else ""
            return f"its {side} width {width}{shard} is not a multiple of {block}, the block size"
    return None
