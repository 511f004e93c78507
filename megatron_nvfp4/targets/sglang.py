"""SGLang, on a packed checkpoint or quantizing a BF16 one as it loads."""

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.planning import precision_of
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import FourOverSix, Precision
from megatron_nvfp4.targets import flashinfer
from megatron_nvfp4.targets.engine import (
    packed_checkpoint,
    require_routed_only,
    served_precision,
    through_plugin,
)
from megatron_nvfp4.targets.limits import ATTENTION_GROUPS
from megatron_nvfp4.targets.settings import Request, Settings

PER_TOKEN = "SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION"
WEIGHTS_ONLY = "SGLANG_FLASHINFER_CUTEDSL_NVFP4_W4A16"
ONLINE_IGNORED = "SGLANG_FP4_IGNORED_LAYERS"
ONLINE_DENSE = "SGLANG_NVFP4_ONLINE_DENSE_LINEAR"
ROUTES_FLAG = "--enable-return-routed-experts"  # what `replay_routing` needs

ONLINE_WEIGHTS = FourOverSix(error="mse", e4m3_max=448, fast_error=True)
ONLINE_ROUNDING_WARNING = (
    "nvfp4_online rounds a weight's outer scale as 1/(amax/2688) and the trainer as 2688/amax, so even "
    "equal settings do not give equal bytes. For rollouts that must match, serve an exported checkpoint."
)
DENSE_EXPERTS_WARNING = (
    "Under its own NVFP4 and MXFP8 methods SGLang builds Mixtral's experts as dense linears, which have no "
    "per-token NVFP4 scales and ignore the MoE back end. Serve it with --for sglang --plugin."
)


def has_dense_experts(shapes: ModelShapes) -> bool:
    return shapes.model_type == "mixtral"


def emit_sglang(request: Request) -> Settings:
    if request.plugin:
        groups = [ATTENTION_GROUPS, str(request.attention_groups)] * (request.attention_groups > 1)
        return through_plugin("sglang", request) + Settings(args=[*plugin_flags(request), *groups])
    precision = served_precision(request)
    if precision is None:
        return Settings(args=_launch_flags(request))
    method = "modelopt_fp4" if precision.format == "nvfp4" else "mxfp8"
    return _quantized(request, precision, method) + packed_checkpoint(request, precision)


def plugin_flags(request: Request) -> list[str]:
    runner = ["--moe-runner-backend", "triton"]  # left to itself, SGLang picks others for some families
    return [*runner, *_launch_flags(request), *_unfused(request)]


def emit_sglang_online(request: Request) -> Settings:
    require_routed_only(request, "nvfp4_online quantizes a MoE model's routed experts only")
    precision = served_precision(request)
    if precision is None or precision.format != "nvfp4":
        raise InputError("nvfp4_online always quantizes to NVFP4. Use --for sglang.")
    if precision.activations == "per_tensor":
        raise InputError("nvfp4_online always uses per-token activation scales.")
    spared = [
        _without_root(linear.engine_name)
        for linear in request.shapes.linears
        if linear.routed and not precision_of(request.plan, linear).quantized
    ]
    differences = []
    if precision.weight_four_over_six != ONLINE_WEIGHTS:
        found = precision.weight_four_over_six
        differences.append(f"4/6 with {found}" if found else "no 4/6")
    if precision.weight_block != "1x16":
        differences.append(f"{precision.weight_block} blocks")
    warnings = [
        f"nvfp4_online fixes weights at 1x16 blocks and 4/6 with {ONLINE_WEIGHTS}. The recipe has "
        f"{' and '.join(differences)}, so the served weights differ from the trained ones. "
        "nvfp4-rl-online has the engine's settings."
    ]
    return _quantized(request, precision, "nvfp4_online") + Settings(
        env={ONLINE_IGNORED: ",".join(dict.fromkeys(spared)), ONLINE_DENSE: "0"},
        notes=["Serve the BF16 checkpoint. SGLang quantizes it while loading."],
        warnings=[*(warnings if differences else []), ONLINE_ROUNDING_WARNING],
    )


def variables(precision: Precision) -> dict[str, str]:
    if precision.format != "nvfp4":
        return {}
    return flashinfer.variables(precision) | {
        PER_TOKEN: "1" if precision.activations == "per_token" else "0",
        WEIGHTS_ONLY: "1" if precision.activations == "bf16" else "0",
    }


def _without_root(name: str) -> str:
    """SGLang renames some families' roots, but not in this variable; a path without one always matches."""
    return name if name.startswith(("model.layers.", "mtp.")) else name[max(name.find("layers."), 0) :]


def _launch_flags(request: Request) -> list[str]:
    # Expert parallelism as wide as the engine keeps each expert, and so each token's row, on one GPU.
    gpus = str(request.engine_gpus)
    return ["--dtype", "bfloat16", "--kv-cache-dtype", "bf16", "--tp-size", gpus, "--ep-size", gpus]


def has_shared_experts(request: Request) -> bool:
    return any(site.group == "shared_experts" for site in request.plan.layout.sites())


def _unfused(request: Request) -> list[str]:
    return ["--disable-shared-experts-fusion"] if has_shared_experts(request) else []


def _quantized(request: Request, precision: Precision, method: str) -> Settings:
    weights_only = precision.activations == "bf16"
    # Left on `auto`, an H100 gets Marlin, which ignores per-token scales without a word.
    backend = "flashinfer_cutedsl" if weights_only else "flashinfer_trtllm_routed"
    args = [
        "--quantization",
        method,
        "--moe-runner-backend",
        backend,
        *_launch_flags(request),
        *_unfused(request),
    ]
    notes = [f"{backend} needs a Blackwell GPU. For older ones, use --for sglang --plugin."]
    warnings = [DENSE_EXPERTS_WARNING] if has_dense_experts(request.shapes) else []
    return Settings(env=variables(precision), args=args, notes=notes, warnings=warnings)
