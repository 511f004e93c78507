"""What a model comes to under a plan, as regions. A trainer and an engine must agree on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megatron_nvfp4.models.planning import precision_of, quantized_linears
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes
from megatron_nvfp4.packing.modelopt import field_name, model_tensors, stored_fields
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.recipe.layout import CACHE
from megatron_nvfp4.transfer.buckets import Bucket
from megatron_nvfp4.transfer.regions import Region


@dataclass(frozen=True)
class Manifest:
    """All that every update will hold."""

    plan: PrecisionPlan
    shapes: ModelShapes
    buckets: Sequence[Bucket]
    device: torch.device
    bitwise: bool = False

    @property
    def vocab_size(self) -> int:
        return self.shapes.text_config["vocab_size"]


def whole_tensors(plan: PrecisionPlan, shapes: ModelShapes) -> dict[str, Region]:
    formats = {
        f"{linear.name}.weight": precision_of(plan, linear).numerics.weights for linear in shapes.linears
    }
    regions = [
        Region.whole(field_name(name, field), stored, shapes.experts if EXPERT in name else 1)
        for name, shape in model_tensors(shapes)
        for field, stored in stored_fields(
            shape, formats.get(name), shapes.family.type_of(name) == "float32"
        ).items()
    ]
    return {region.name: region for region in regions}


def forward_numerics(plan: PrecisionPlan, shapes: ModelShapes) -> dict[str, Any]:
    """How each quantized module computes, in words that can be compared and shown."""
    return {
        f"{linear.module} of layer {linear.layer}": (
            f"weights in {precision.numerics.weights} and "
            f"inputs in {precision.numerics.activations or 'BF16'}"
        )
        for linear, precision in quantized_linears(plan, shapes)
        if not linear.mtp
    } | cache_numerics(plan)


def cache_numerics(plan: PrecisionPlan) -> dict[str, str]:
    return {f"{CACHE} of layer {layer}": str(fmt) for layer, fmt in plan.cache_formats.items()}
