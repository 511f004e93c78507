"""A precision in TransformerEngine's terms."""

from typing import Any

from megatron_nvfp4.errors import Refusal
from megatron_nvfp4.recipe import FourOverSix, Precision, PrecisionPlan

FAST_MATH = "NVTE_USE_FAST_MATH"
FAST_ERROR = "NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH"

# The variable that gives each recipe field its default, once, when TransformerEngine is imported.
FIELD_VARIABLES = {
    "disable_rht": "NVTE_NVFP4_DISABLE_RHT",
    "disable_stochastic_rounding": "NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING",
    "disable_2d_quantization": "NVTE_NVFP4_DISABLE_2D_QUANTIZATION",
    "row_scaled_activation": "NVTE_NVFP4_ROW_SCALED_ACTIVATION",
    "nvfp4_4over6": "NVTE_NVFP4_4OVER6",
    "nvfp4_4over6_e4m3_use_256": "NVTE_NVFP4_4OVER6_E4M3_USE_256",
    "nvfp4_4over6_err_mode": "NVTE_NVFP4_4OVER6_ERR_MODE",
    "backward_override": "NVTE_BACKWARD_OVERRIDE",
}


def recipe_arguments(precision: Precision) -> tuple[str, dict[str, Any]]:
    """The recipe class's name, and every keyword that a variable could otherwise decide."""
    if not precision.quantized:
        raise ValueError("BF16 has no TransformerEngine recipe.")
    if precision.activations == "bf16":
        raise Refusal(
            f"The precision '{precision.name}' quantizes weights only, and TransformerEngine always "
            "quantizes activations too",
            "Use the triton back end, or 'activations: per_token'",
        )
    if precision.format == "mxfp8":
        return "MXFP8BlockScaling", {"backward_override": precision.backward}
    searches = _four_over_six(precision)
    errors = {search.error for search in searches.values()}
    if len(errors) > 1:
        raise Refusal(
            f"The precision '{precision.name}' measures the 4/6 error as MAE on one operand and MSE on the "
            "other, and a TransformerEngine recipe has one error mode",
            "Give both the same 'error'",
        )
    return "NVFP4BlockScaling", {
        # Both serve only the quantized backward pass, which backward_override replaces.
        "disable_rht": True,
        "disable_stochastic_rounding": True,
        "disable_2d_quantization": precision.weight_block == "1x16",
        "row_scaled_activation": precision.activations == "per_token",
        "nvfp4_4over6": _scope(list(searches)),
        "nvfp4_4over6_e4m3_use_256": _scope([name for name in searches if searches[name].e4m3_max == 256]),
        "nvfp4_4over6_err_mode": (errors.pop() if errors else "mae").upper(),
        "backward_override": precision.backward,
    }


def process_environment(plan: PrecisionPlan) -> dict[str, str]:
    """The two switches that have no recipe field: the kernels read them for the whole process."""
    quantized = [precision for precision in plan.precisions() if precision.quantized]
    for precision in quantized:
        recipe_arguments(precision)
    fast = {search.fast_error for precision in quantized for search in _four_over_six(precision).values()}
    if len(fast) > 1:
        raise Refusal(
            f"The recipe '{plan.recipe.name}' mixes fast and exact 4/6 error, and TransformerEngine has one "
            f"switch for the whole process ({FAST_ERROR})",
            "Use the same 'fast_error' everywhere",
        )
    return {FAST_MATH: "0", FAST_ERROR: "1" if True in fast else "0"}


def variables(plan: PrecisionPlan, precision: Precision) -> dict[str, str]:
    """Makes `precision` the default, for hosts that construct their recipe without arguments."""
    _, arguments = recipe_arguments(precision)
    fields = {
        FIELD_VARIABLES[name]: str(int(value)) if isinstance(value, bool) else value
        for name, value in arguments.items()
    }
    return fields | process_environment(plan) if precision.format == "nvfp4" else fields


def _four_over_six(precision: Precision) -> dict[str, FourOverSix]:
    operands = {"weights": precision.weight_four_over_six, "activations": precision.activation_four_over_six}
    return {name: search for name, search in operands.items() if search}


def _scope(operands: list[str]) -> str:
    return "all" if len(operands) == 2 else next(iter(operands), "none")
