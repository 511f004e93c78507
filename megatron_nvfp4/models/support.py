"""What the sync can do for a model, told from its config alone."""

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.planning import quantized_linears
from megatron_nvfp4.models.shapes import Linear, ModelShapes
from megatron_nvfp4.models.weight_names import WeightNames
from megatron_nvfp4.recipe import PrecisionPlan


def require_syncable(plan: PrecisionPlan, shapes: ModelShapes) -> None:
    """For an engine that fuses linears as SGLang and vLLM do."""
    if unplaced := tensors_without_megatron_name(shapes):
        raise InputError(
            f"The family {shapes.model_type} does not say where Megatron keeps {unplaced[0]}, so the sync "
            "cannot send it. Add it to the family's `weights` (docs/families.md says how)."
        )
    if problem := unshared_outer_scale(plan, shapes):
        raise InputError(problem)


def tensors_without_megatron_name(shapes: ModelShapes) -> list[str]:
    placed = {name for weight in WeightNames(shapes) if weight.paths for name in weight.parts}
    names = [f"{linear.name}.weight" for linear in shapes.linears if not linear.mtp]
    names += [tensor.name for tensor in shapes.tensors if not tensor.mtp]
    return [name for name in names if name not in placed]


def unshared_outer_scale(plan: PrecisionPlan, shapes: ModelShapes) -> str | None:
    """Names linears that engines fuse under one outer scale, and that Megatron quantizes apart."""
    first: dict[tuple[str, str | None], Linear] = {}
    for linear, precision in quantized_linears(plan, shapes):
        other = first.setdefault((linear.engine_name, linear.module), linear)
        fmt = precision.numerics.weights
        if other.megatron_path != linear.megatron_path and fmt and fmt.has_outer_scale:
            return (
                f"Engines give {other.name} and {linear.name} one outer scale, and Megatron gives them one "
                f"each, so the two sides would compute with other weights. Keep {linear.module} in bf16."
            )
    return None
