"""What SGLang and vLLM have in common."""

import json

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.planning import quantized_linears, sharding_problems
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import Precision, PrecisionPlan
from megatron_nvfp4.targets.checkpoint import checkpoint_metadata, stored_precision
from megatron_nvfp4.targets.settings import Request, Settings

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
# NCCL's ranks must agree on it. SGLang sets 0 for itself unless it is given.
NCCL_VARIABLES = {"NCCL_CUMEM_ENABLE": "0"}
ENGINE_NCCL = "2.30.7"
"""The release that SGLang 1.0.1 and vLLM 0.35 bring."""
LIVE_UPDATES = Settings(
    env=NCCL_VARIABLES,
    notes=[
        f"For live updates between GPUs, the trainer needs NCCL_CUMEM_ENABLE=0 too, and NCCL {ENGINE_NCCL}."
    ],
)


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


def through_plugin(request: Request) -> Settings:
    """What both engines need to compute a recipe with the trainer's kernels."""
    _require_whole_experts(request)
    require_plugin_can_serve(request.plan, request.shapes, request.engine_gpus)
    precision = stored_precision(request.plan, request.shapes)
    inputs = precision.numerics.activations if precision else None
    return Settings(
        args=["--quantization", PLUGIN],
        notes=[
            "Install megatron_nvfp4 in the engine's environment, and serve what `megatron-nvfp4 export` "
            "wrote under this recipe. The plugin reads the recipe from there."
        ],
        warnings=[BATCH_SCALE_WARNING] if inputs and inputs.scales_whole_tensor else [],
    )


def require_plugin_can_serve(plan: PrecisionPlan, shapes: ModelShapes, ranks: int) -> None:
    """`ranks` share each dense linear by tensor parallelism."""
    routed = [linear for linear in shapes.linears if linear.routed]
    fc1_parts = {linear.name.rpartition(".")[2] for linear in routed if linear.module == "routed_experts.fc1"}
    if routed and (len(fc1_parts) != 2 or any(linear.bias for linear in routed)):
        raise InputError(
            "The serving plugin computes SwiGLU experts without biases, and this model has others. "
            "Use the engine's own kernels."
        )
    for linear, precision in quantized_linears(plan, shapes):
        inputs = precision.numerics.activations
        splits_inputs = ranks > 1 and not linear.routed and str(linear.module).endswith((".fc2", ".proj"))
        if splits_inputs and inputs is not None and inputs.has_outer_scale:
            raise InputError(
                f"{ranks} GPUs would each see a part of the input of {linear.module}, but a token's scale "
                "needs its whole row. Keep that module in bf16, or give each engine one GPU."
            )
        if linear.engine_name.endswith(".kv_b_proj"):
            raise InputError(
                "Engines fold latent attention's kv_b_proj into the queries and outputs, so its inputs are "
                f"never quantized. Keep {linear.module} in bf16."
            )
    for problem in sharding_problems(plan, shapes, Parallelism(tensor=ranks, expert_tensor=1)):
        raise InputError(problem)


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
