"""Which plans and families can give trainer and sampler the same bits."""

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.recipe.plan import PrecisionPlan

BITWISE_FAMILIES = ("qwen3_moe", "qwen2_moe", "granitemoe")


def require_bitwise_family(family: str) -> None:
    if family not in BITWISE_FAMILIES:
        raise InputError(
            f"Bitwise mode covers the families {', '.join(BITWISE_FAMILIES)}, and this model is {family}. "
            "Turn bitwise off."
        )


def require_bitwise_plan(plan: PrecisionPlan, backend: str = "auto") -> None:
    if backend == "te":
        raise InputError(
            "Bitwise mode cannot use the te back end, whose products no sampler shares. Use auto or triton."
        )
    for precision in plan.precisions():
        activations = precision.numerics.activations
        if activations and activations.scales_whole_tensor:
            raise InputError(
                f"Recipe '{plan.recipe.name}' has per-tensor activation scales, which make a token depend on "
                "its batch, so bitwise mode cannot run it. Use per-token scales, as nvfp4-rl does."
            )
