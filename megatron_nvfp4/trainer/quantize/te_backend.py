"""The `te` back end: a real TransformerEngine recipe for each linear, through Megatron's `finish_init`."""

import dataclasses
import os
from typing import Any

from megatron.core.enums import Fp4Recipe, Fp8Recipe
from megatron.core.quantization.quant_config import MatchContext, QuantizationConfig
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.numerics import MXFP8, NVFP4
from megatron_nvfp4.recipe import BF16, Precision, PrecisionPlan
from megatron_nvfp4.targets.transformer_engine import process_environment, recipe_arguments
from megatron_nvfp4.trainer.quantize.conflicts import FORMAT_IS_OURS
from megatron_nvfp4.trainer.sites import BuiltLinear, Model, chunks_of, configs_of, split_of


def build_recipe(precision: Precision) -> Any:
    """Goes through the constructor, which alone derives the quantizers' parameters."""
    from transformer_engine.common import recipe

    name, arguments = recipe_arguments(precision)
    recipe_class: Any = getattr(recipe, name, None)
    # The constructor ignores keywords that it does not know.
    known = {field.name for field in dataclasses.fields(recipe_class)} if recipe_class else set()
    if missing := sorted(set(arguments) - known):
        raise InputError(
            f"This TransformerEngine has no {name} with {', '.join(missing)}. "
            "Install transformer-engine 2.21 or later, or use the triton back end."
        )
    try:
        recipe_class()  # Megatron starts each forward from this default, which NVTE_* variables fill in
    except (AssertionError, ValueError) as error:
        reason = str(error).partition("Assertion failed, ")[2].partition(" [type=")[0] or error
        raise InputError(
            f"TransformerEngine refuses this environment: {reason} Unset that variable."
        ) from None
    return recipe_class(**arguments)


def check(
    plan: PrecisionPlan, assignments: list[tuple[BuiltLinear, Precision]], allow_split_scales: bool
) -> None:
    for precision in plan.precisions():
        if precision.quantized:
            build_recipe(precision)
    for name, needed in process_environment(plan).items():
        if os.environ.get(name, needed) != needed:
            raise InputError(
                f"{name}={os.environ[name]} would change the bytes that recipe '{plan.recipe.name}' "
                f"defines. Unset it, or set it to {needed}."
            )
    for site, precision in assignments:
        if precision.quantized:
            _check_site(site, precision, allow_split_scales)


def install(model: Model, plan: PrecisionPlan, assignments: list[tuple[BuiltLinear, Precision]]) -> None:
    quantized = sorted(
        (p for p in plan.precisions() if p.quantized), key=lambda p: (p.format != "nvfp4", p.name)
    )
    if not quantized:
        return
    os.environ.update(process_environment(plan))
    _enable_outer_context(model, quantized[0])
    assigned = {site.linear: precision for site, precision in assignments}
    for chunk in chunks_of(model):
        for path, module in list(chunk.named_modules()):
            # A linear left without a recipe would inherit the outer one.
            if hasattr(module, "finish_init"):
                module.finish_init(_module_config(path, assigned.get(module, BF16)))
            if isinstance(module, TEGroupedMLP):
                _pad_tokens(module)


def numerics_in_force(linear: Any) -> LinearNumerics:
    """Reads back what the recipe that Megatron will build for this linear computes."""
    params = getattr(linear, "te_quant_params", None)
    if params is None or not params.training_recipe.recipe_attrs:
        return LinearNumerics()
    attributes = params.training_recipe.recipe_attrs
    backward = attributes["backward_override"]
    if params.training_recipe.fp8_quantization_recipe:
        return LinearNumerics(weights=MXFP8(), activations=MXFP8(), backward=backward)

    def operand(scope: str, **layout: Any) -> NVFP4:
        if attributes["nvfp4_4over6"] in (scope, "all"):
            layout["four_over_six"] = attributes["nvfp4_4over6_err_mode"].lower()
            layout["e4m3_max"] = 256 if attributes["nvfp4_4over6_e4m3_use_256"] in (scope, "all") else 448
            layout["fast_error"] = os.environ.get("NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH") == "1"
        return NVFP4(**layout)

    block = "16x16" if attributes["fp4_quant_fwd_weight"].fp4_2d_quantization else "1x16"
    scaling = "per_token" if attributes["row_scaled_activation"] else "per_tensor"
    return LinearNumerics(
        weights=operand("weights", block=block),
        activations=operand("activations", scaling=scaling),
        backward=backward,
    )


def _check_site(site: BuiltLinear, precision: Precision, allow_split_scales: bool) -> None:
    where = f"{site.module} of {site.position}"
    if not hasattr(site.linear, "finish_init"):
        raise InputError(
            f"{where} is a {type(site.linear).__name__}, not a TransformerEngine linear. Build the model "
            "with --transformer-impl transformer_engine, or use the triton back end."
        )
    if precision.format != "nvfp4" or not split_of(site.linear):
        return
    gathers_input = site.linear.sequence_parallel and site.linear.parallel_mode == "column"
    if precision.activations == "per_token" and (gathers_input or site.linear.config.tp_comm_overlap):
        raise InputError(
            f"TransformerEngine cannot use per-token scales in {where} with sequence parallelism or "
            "communication overlap. Keep it in BF16 with a rule, or use the triton back end."
        )
    if not allow_split_scales:
        flag = "expert tensor" if site.module.startswith("routed_experts") else "tensor"
        raise InputError(
            f"With {flag} parallelism, TransformerEngine scales each shard of {where} on its own, so the "
            f"trainer would disagree with the sampler. Set the {flag} parallel size to 1, use the triton "
            "back end, or accept the mismatch with allow_split_scales=True (--allow-split-scales)."
        )


def _attributes(precision: Precision) -> dict[str, Any]:
    # Megatron sets these on a default recipe after construction, so the derived ones must go along.
    return {name: value for name, value in vars(build_recipe(precision)).items() if not name.startswith("_")}


def _module_config(path: str, precision: Precision) -> QuantizationConfig:
    recipe: dict[str, Any] = {}
    if precision.quantized:
        kind = {"fp4_quantization_recipe": Fp4Recipe.nvfp4}
        if precision.format == "mxfp8":
            kind = {"fp8_quantization_recipe": Fp8Recipe.mxfp8}
        recipe = {**kind, "recipe_attrs": _attributes(precision), "override_nonquantized_autocast": True}
    payload = {"transformer_engine_config_type": "TEQuantizationParams", "training_recipe": recipe}
    return QuantizationConfig(payload, MatchContext(module_path=path, layer_number=None), precision.name)


def _enable_outer_context(model: Model, precision: Precision) -> None:
    """Megatron pads tokens, and recomputes under TE's checkpoint, only when a global format is set."""
    for config in configs_of(model):
        # No product runs under this recipe, so it needs no settings: every linear has its own.
        config.fp4, config.fp8 = ("e2m1", None) if precision.format == "nvfp4" else (None, "e4m3")
        config.fp4_recipe, config.fp8_recipe = Fp4Recipe.nvfp4, Fp8Recipe.mxfp8
        setattr(config, FORMAT_IS_OURS, True)


def _pad_tokens(experts: Any) -> None:
    """`TEGroupedMLP` builds these in its constructor only, when the format was not yet set."""
    from megatron.core.extensions.transformer_engine import Fp8Padding, Fp8Unpadding

    alignment = get_align_size_for_quantization(experts.config)
    experts.quantization_padding = Fp8Padding(experts.num_local_experts, align_size=alignment)
    experts.quantization_unpadding = Fp8Unpadding(experts.num_local_experts, align_size=alignment)
