"""The metadata of a ModelOpt-layout checkpoint: it tells an engine which modules are packed."""

from dataclasses import dataclass
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.planning import precision_of, quantized_linears
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import Precision, PrecisionPlan, Recipe
from megatron_nvfp4.recipe.loading import recipe_from_yaml
from megatron_nvfp4.targets.exclusions import Exclusions
from megatron_nvfp4.targets.settings import single_precision

# The ModelOpt layout does not say how weights were quantized, so the recipe goes along under this key.
RECORD_KEY = "megatron_nvfp4"
RECORD_VERSION = 1


@dataclass(frozen=True)
class CheckpointMetadata:
    quantization_config: dict[str, Any]
    """Goes into config.json under that key."""
    hf_quant_config: dict[str, Any]
    """The content of hf_quant_config.json."""


def checkpoint_metadata(plan: PrecisionPlan, shapes: ModelShapes) -> CheckpointMetadata | None:
    """None if nothing is quantized. Refuses a plan that SGLang or vLLM would read as another."""
    precision = stored_precision(plan, shapes)
    if precision is None:
        return None
    algorithm = precision.format.upper()
    if precision.format == "nvfp4" and precision.activations == "bf16":
        algorithm = "W4A16_NVFP4"
    excluded = _excluded_modules(plan, shapes)
    _require_exact(Exclusions(excluded, shapes), plan, shapes, precision)
    # No KV cache entry: engines read one as a request for an FP8 cache.
    common = {"quant_algo": algorithm, "group_size": precision.block_size}
    record = {RECORD_KEY: {"version": RECORD_VERSION, "recipe": plan.resolved_recipe().to_yaml()}}
    return CheckpointMetadata(
        quantization_config={"quant_method": "modelopt", **common, "ignore": excluded, **record},
        hf_quant_config={
            "producer": {"name": "modelopt"},  # engines recognise the layout by this name
            "quantization": {**common, "kv_cache_quant_algo": None, "exclude_modules": excluded},
            **record,
        },
    )


def exported_recipe(shapes: ModelShapes, export: str) -> Recipe | None:
    """None unless `export` quantized the model."""
    quantization = shapes.text_config.get("quantization_config")
    if not isinstance(quantization, dict) or (record := quantization.get(RECORD_KEY)) is None:
        return None
    if record.get("version") != RECORD_VERSION:
        raise InputError(f"A newer megatron_nvfp4 wrote {export}. Upgrade this copy.")
    return recipe_from_yaml(record["recipe"], f"{export}/config.json")


def stored_precision(plan: PrecisionPlan, shapes: ModelShapes) -> Precision | None:
    """The one precision of everything that an engine would hold packed."""
    precision = single_precision(plan, forward_only=True)
    if precision and precision.format == "mxfp8" and precision.activations == "bf16":
        raise InputError("Engines have no weights-only MXFP8. Quantize activations too, or use NVFP4.")
    packed = {linear.engine_name for linear, _ in quantized_linears(plan, shapes)}
    for linear in shapes.linears:
        if linear.mtp and linear.engine_name in packed:
            raise InputError("Engines load MTP layers as a separate draft model. Keep 'layers: mtp' in bf16.")
        if linear.engine_name in packed and not precision_of(plan, linear).quantized:
            raise InputError(
                f"In layer {linear.layer}, {linear.module} is BF16 and its partner is not, but engines run "
                "fc1 and fc2 of the routed experts in one kernel. Give both the same precision."
            )
    return precision


def _excluded_modules(plan: PrecisionPlan, shapes: ModelShapes) -> list[str]:
    """Full names, as stored and as the engines fuse them: the one form that every matcher reads alike."""
    names = ["lm_head"]
    for linear in shapes.linears:
        if not precision_of(plan, linear).quantized:
            names += [linear.engine_name] if linear.routed else [linear.name, linear.engine_name]
    # Engines build convolutions as linears.
    names += [
        tensor.name.removesuffix(".weight")
        for tensor in shapes.tensors
        if len(tensor.shape) > 1 and tensor.name.endswith(".weight")
    ]
    # These hold modules that no family lists. A dot ends the name for matchers that take no wildcard.
    for prefix in (*shapes.mtp_layer_names, *shapes.family.other_modules):
        names += [f"{prefix}.", f"{prefix}.*"]
    return list(dict.fromkeys(names))


def _require_exact(
    exclusions: Exclusions, plan: PrecisionPlan, shapes: ModelShapes, stored: Precision
) -> None:
    in_sglang = exclusions.by_path if stored.format == "mxfp8" else exclusions.in_sglang
    for linear, _ in quantized_linears(plan, shapes):
        for engine, spares in (("SGLang", in_sglang), ("vLLM", exclusions.in_vllm)):
            if spares(linear):
                raise InputError(
                    f"{engine} would take an exclusion of another module for {linear.engine_name} too. "
                    f"Give {linear.module} the same precision in every layer, or keep it in bf16."
                )
