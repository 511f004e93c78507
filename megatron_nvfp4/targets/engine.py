"""What SGLang and vLLM have in common."""

import json
from collections.abc import Mapping
from dataclasses import replace

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.planning import quantized_linears
from megatron_nvfp4.models.support import unshared_outer_scale
from megatron_nvfp4.recipe import Precision
from megatron_nvfp4.targets.checkpoint import RECORD_KEY, checkpoint_metadata, stored_precision
from megatron_nvfp4.targets.limits import Setup, require_within_limits
from megatron_nvfp4.targets.megatron import recipe_variable
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE, ROLLOUT_VARIABLE, Request, Settings

STATIC_SCALE_WARNING = (
    "With per-tensor activations the trainer takes each scale from the batch, while the engine uses the "
    "checkpoint's fixed input_scale, so the two cannot agree exactly. Per-token scales remove this."
)

BATCH_SCALE_WARNING = (
    "With per-tensor activations each side takes the scale from its own batch, so the two cannot agree "
    "exactly. Per-token scales remove this."
)

KEY_VARIABLE = "MEGATRON_NVFP4_ENGINE_KEY"
PLUGIN = "megatron_nvfp4"
"""The serving plugin's name, as a value of an engine's `--quantization`."""
CONFIRM_ACTION = f"{PLUGIN}_confirm"
"""An action of SGLang's /weights_checker, which fails unless the plugin may serve its weights."""
UNCONFIRMED = (
    "An SGLang engine did not confirm that it holds the trainer's bytes; its log says why. It needs this "
    f"package, {RECIPE_VARIABLE} and {ROLLOUT_VARIABLE}=1, a BF16 checkpoint, and no other quantization."
)
# NCCL's ranks must agree on it. SGLang sets 0 for itself unless it is given.
NCCL_VARIABLES = {"NCCL_CUMEM_ENABLE": "0"}
_NVLINK_BETWEEN_NODES = ("gb200", "gb300")
NO_NVLINK = (
    "NCCL_CUMEM_ENABLE=0 turns off NVLink between these GPUs' nodes. Set it to 1 for the trainer and the "
    "servers."
)
ENGINE_NCCL = "2.30.7"
"""The release that SGLang 1.0.1 and vLLM 0.35 bring."""
LIVE_UPDATES = Settings(
    env=NCCL_VARIABLES,
    notes=[
        f"For live updates between GPUs, the trainer needs NCCL_CUMEM_ENABLE=0 too, and NCCL {ENGINE_NCCL}."
        " On GB200 and GB300, set it to 1 on both sides, because 0 turns off NVLink between nodes."
    ],
)


def nccl_variables(gpu: str | None) -> dict[str, str]:
    """For both sides of a job. NVLink between nodes needs the memory that NCCL_CUMEM_ENABLE=0 turns off."""
    needs_cumem = any(name in str(gpu).lower() for name in _NVLINK_BETWEEN_NODES)
    return {"NCCL_CUMEM_ENABLE": "1"} if needs_cumem else NCCL_VARIABLES


def lacks_nvlink(gpu: str, variables: Mapping[str, str]) -> bool:
    return nccl_variables(gpu) != NCCL_VARIABLES and NCCL_VARIABLES.items() <= variables.items()


def served_precision(request: Request) -> Precision | None:
    """The plan's precision, if an engine's kernels can compute it."""
    plan, shapes = request.plan, request.shapes
    _require_whole_experts(request)
    for linear, precision in quantized_linears(plan, shapes):
        if precision.format != "nvfp4":
            continue
        if linear.routed and linear.bias:
            raise InputError("This model's experts have biases, and the engines' NVFP4 experts take none.")
        if not linear.routed and precision.activations == "per_token":
            raise InputError(
                f"Engines have per-token scales for routed experts only, and would run {linear.module} with "
                "a fixed scale. Keep it in bf16, or add --plugin."
            )
    return stored_precision(plan, shapes)


def through_plugin(kind: str, request: Request) -> Settings:
    """What both engines need to compute a recipe with the trainer's kernels."""
    engine, bitwise = request.engine(kind), bool(request.bitwise)
    require_within_limits(Setup(plan=request.plan, shapes=request.shapes, bitwise=bitwise, engine=engine))
    precision = stored_precision(request.plan, request.shapes)
    inputs = precision.numerics.activations if precision else None
    is_export = RECORD_KEY in (request.shapes.text_config.get("quantization_config") or {})
    return (Settings() if is_export else recipe_variable(request)) + Settings(
        args=["--quantization", PLUGIN],
        notes=[
            "Install megatron_nvfp4 in the engine's environment. The plugin reads the recipe from an export, "
            f"and quantizes any other checkpoint as {RECIPE_VARIABLE} says."
        ],
        warnings=[BATCH_SCALE_WARNING] if inputs and inputs.scales_whole_tensor else [],
    )


def rollout_settings(kind: str, request: Request) -> Settings:
    """The variables under which a framework's trainer runs the recipe, and its engine quantizes updates."""
    if problem := unshared_outer_scale(request.plan, request.shapes):
        raise InputError(problem)
    note = "Install megatron_nvfp4 for trainer and engine alike, and give both the BF16 checkpoint."
    served = replace(through_plugin(kind, request), args=[], notes=[note])
    return recipe_variable(request) + served + Settings(env={ROLLOUT_VARIABLE: "1"})


def _require_whole_experts(request: Request) -> None:
    if request.shapes.experts % request.engine_gpus:
        raise InputError(
            f"{request.shapes.experts} experts do not divide among {request.engine_gpus} GPUs, so they would "
            "not stay whole. Give --engine-gpus a divisor."
        )


def require_routed_only(request: Request, reason: str) -> None:
    for linear, _ in quantized_linears(request.plan, request.shapes):
        if not linear.routed:
            raise InputError(f"{reason}, and the recipe quantizes {linear.module}. Keep it in bf16.")


def packed_checkpoint(request: Request, precision: Precision) -> Settings:
    """What an engine that loads packed weights needs besides its flags."""
    metadata = checkpoint_metadata(request.plan, request.shapes)
    assert metadata is not None
    inputs = precision.numerics.activations
    return Settings(
        files={"hf_quant_config.json": json.dumps(metadata.hf_quant_config, indent=2) + "\n"},
        notes=["The checkpoint decides which layers are packed: write it with `megatron-nvfp4 export`."],
        warnings=[STATIC_SCALE_WARNING] if inputs and inputs.scales_whole_tensor else [],
    )
