"""What each side needs for bitwise mode."""

import os

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.recipe.bitwise import require_bitwise_family, require_bitwise_plan
from megatron_nvfp4.targets.settings import BITWISE_VARIABLE, Request, Settings

NO_PREFILL_GRAPHS = "--disable-prefill-cuda-graph"
_SWITCH = {"1": True, "true": True, "0": False, "false": False, "": False}


def bitwise_settings(target: str, request: Request) -> Settings:
    """Added to those of the target's plugin."""
    if not request.plugin or target not in ("megatron", "sglang"):
        raise InputError("Bitwise mode needs --plugin, and the target megatron or sglang.")
    require_bitwise_engine(request.plan, request.shapes, request.engine_gpus)
    if target == "megatron":
        return Settings(env={BITWISE_VARIABLE: "1"}, args=["--moe-token-dispatcher-type", "alltoall"])
    note = "These include bitwise mode's half for the engine. With --no-bitwise it keeps its own attention."
    return Settings(env={BITWISE_VARIABLE: "1"}, args=[NO_PREFILL_GRAPHS], notes=[note])


def engine_can_be_bitwise(target: str, request: Request) -> bool:
    try:
        return bool(bitwise_settings(target, request)) and target == "sglang"
    except InputError:
        return False


def require_bitwise_engine(plan: PrecisionPlan, shapes: ModelShapes, gpus: int) -> None:
    require_bitwise_family(shapes.model_type)
    require_bitwise_plan(plan)
    if gpus > 1:
        raise InputError(
            f"Bitwise mode does not cover an engine on {gpus} GPUs, whose tensor parallelism splits sums. "
            "Start an engine on each GPU, or turn bitwise off."
        )


def bitwise_from_environment() -> bool:
    written = os.environ.get(BITWISE_VARIABLE, "")
    if (value := _SWITCH.get(written.strip().lower())) is None:
        raise InputError(f"{BITWISE_VARIABLE} is '{written}'. Set it to 1 or 0.")
    return value
