"""The `te` back end: a real TransformerEngine recipe for each quantized linear."""

import os
from typing import Any

from megatron.core.transformer.moe.experts import TEGroupedMLP
from pydantic import ValidationError

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.numerics import MXFP8, NVFP4
from megatron_nvfp4.recipe import Precision, PrecisionPlan
from megatron_nvfp4.targets.transformer_engine import process_environment, recipe_arguments
from megatron_nvfp4.trainer.overrides import extend, extend_beneath
from megatron_nvfp4.trainer.quantize.backends import te_recipe_class
from megatron_nvfp4.trainer.quantize.te_linears import (
    DenseUnderRecipe,
    GroupedUnderRecipe,
    PaddedExperts,
    UnderRecipe,
)
from megatron_nvfp4.trainer.sites import BuiltLinear, Model, chunks_of, split_of

_ROW_MULTIPLES = {"nvfp4": 128, "mxfp8": 32}  # as megatron-core 0.21 pads


def build_recipe(precision: Precision) -> Any:
    """Goes through the constructor, which alone derives the quantizers' parameters."""
    recipe_class = te_recipe_class(precision)
    try:
        recipe_class()  # the default, which NVTE_* variables fill in and TE builds where it is given none
    except ValidationError as error:  # its recipes are pydantic's dataclasses
        reason = error.errors()[0]["ctx"]["error"]
        raise InputError(
            f"TransformerEngine refuses this environment: {reason} Unset that variable."
        ) from None
    return recipe_class(**recipe_arguments(precision)[1])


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
    if not any(precision.quantized for precision in plan.precisions()):
        return
    os.environ.update(process_environment(plan))
    recipes = {precision: build_recipe(precision) for precision in plan.precisions() if precision.quantized}
    for site, precision in assignments:
        if precision.quantized:
            grouped = hasattr(site.linear, "num_gemms")
            extend_beneath(site.linear, GroupedUnderRecipe if grouped else DenseUnderRecipe, _te_class(site))
            site.linear.te_recipe = recipes[precision]
            site.linear.row_multiple = _ROW_MULTIPLES[precision.format]
    for module in (module for chunk in chunks_of(model) for module in chunk.modules()):
        if isinstance(module, TEGroupedMLP) and any(isinstance(p, UnderRecipe) for p in module.children()):
            extend(module, PaddedExperts)


def numerics_in_force(linear: Any) -> LinearNumerics | None:
    """Reads back what a linear's recipe computes. None if Megatron has given it one."""
    if not isinstance(linear, UnderRecipe):
        megatrons = getattr(linear, "will_execute_quantized", None)
        config = getattr(linear, "config", None)
        quantized = bool(getattr(config, "fp8", None) or getattr(config, "fp4", None))
        return None if megatrons and megatrons(quantized) else LinearNumerics()
    recipe = linear.te_recipe
    if recipe.mxfp8():
        return LinearNumerics(weights=MXFP8(), activations=MXFP8(), backward=recipe.backward_override)

    def operand(scope: str, **layout: Any) -> NVFP4:
        if recipe.nvfp4_4over6 in (scope, "all"):
            layout["four_over_six"] = recipe.nvfp4_4over6_err_mode.lower()
            layout["e4m3_max"] = 256 if recipe.nvfp4_4over6_e4m3_use_256 in (scope, "all") else 448
            layout["fast_error"] = os.environ.get("NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH") == "1"
        return NVFP4(**layout)

    block = "16x16" if recipe.fp4_quant_fwd_weight.fp4_2d_quantization else "1x16"
    scaling = "per_token" if recipe.row_scaled_activation else "per_tensor"
    return LinearNumerics(
        weights=operand("weights", block=block),
        activations=operand("activations", scaling=scaling),
        backward=recipe.backward_override,
    )


def _te_class(site: BuiltLinear) -> type:
    from transformer_engine import pytorch as te

    for kind in (te.GroupedLinear, te.LayerNormLinear, te.Linear):
        if isinstance(site.linear, kind):
            return kind
    raise InputError(
        f"{site.module} of {site.position} is a {type(site.linear).__name__}, not a TransformerEngine "
        "linear. Build the model with --transformer-impl transformer_engine, or use the triton back end."
    )


def _check_site(site: BuiltLinear, precision: Precision, allow_split_scales: bool) -> None:
    where = f"{site.module} of {site.position}"
    _te_class(site)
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
