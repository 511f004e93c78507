"""What a model comes to under a plan, as windows. A trainer and an engine must agree on it."""

from typing import Any

from megatron_nvfp4.models.planning import precision_of, quantized_linears
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes
from megatron_nvfp4.packing.modelopt import field_name, model_tensors, stored_fields
from megatron_nvfp4.packing.windows import Window
from megatron_nvfp4.recipe import PrecisionPlan


def whole_tensors(plan: PrecisionPlan, shapes: ModelShapes) -> dict[str, Window]:
    formats = {
        f"{linear.name}.weight": precision_of(plan, linear).numerics.weights for linear in shapes.linears
    }
    windows = [
        Window.whole(field_name(name, field), stored, shapes.experts if EXPERT in name else 1)
        for name, shape in model_tensors(shapes)
        for field, stored in stored_fields(
            shape, formats.get(name), shapes.family.type_of(name) == "float32"
        ).items()
    ]
    return {window.name: window for window in windows}


def forward_numerics(plan: PrecisionPlan, shapes: ModelShapes) -> dict[str, Any]:
    """How each quantized module computes, in words that can be compared and shown."""
    return {
        f"{linear.module} of layer {linear.layer}": (
            f"weights in {precision.numerics.weights} and "
            f"inputs in {precision.numerics.activations or 'BF16'}"
        )
        for linear, precision in quantized_linears(plan, shapes)
        if not linear.mtp
    }
