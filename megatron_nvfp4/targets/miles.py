"""miles: Megatron and SGLang behind one command line, with a weight sync of its own."""

from dataclasses import replace

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.planning import precision_of
from megatron_nvfp4.recipe import Precision
from megatron_nvfp4.targets.checkpoint import stored_precision
from megatron_nvfp4.targets.engine import require_routed_only, rollout_settings
from megatron_nvfp4.targets.megatron import USE_PLUGIN, native_plan, native_settings, plugin_settings
from megatron_nvfp4.targets.settings import Request, Settings
from megatron_nvfp4.targets.sglang import emit_sglang, plugin_flags

INIT_HOOK = ["--custom-megatron-init-path", "megatron_nvfp4.hosts.miles_init"]
SCALE_WARNING = (
    "miles' own quantizer needs Blackwell, and rounds a weight's outer scale as 1/(c/amax) where the trainer "
    "has amax/c, so many matrices differ in their scale's last bit. With the settings of `emit --for miles "
    "--plugin`, the engine quantizes as the trainer does."
)
_CHECKPOINT_NOTES = {
    "nvfp4": "Pass that checkpoint as --hf-checkpoint, and the variables to Ray's runtime environment.",
    "mxfp8": (
        "miles syncs MXFP8 only into a checkpoint from its tools/convert_hf_to_mxfp8.py. Give that tool the "
        "same --extra-high-precision-layers-hf and layer counts, then check the result with `audit`."
    ),
}


def emit_miles(request: Request) -> Settings:
    if request.plugin:
        note = "Put the variables in Ray's runtime environment, where both sides get them."
        flags = Settings(args=[*INIT_HOOK, *_as_miles_flags(plugin_flags(request))], notes=[note])
        return plugin_settings(request) + rollout_settings("sglang", request) + flags
    require_routed_only(request, "These settings cover routed experts only")
    precision = stored_precision(request.plan, request.shapes)
    engine = emit_sglang(request)
    engine = replace(engine, args=_as_miles_flags(engine.args))
    if precision is None:
        return native_settings(request, remedy="") + engine
    if precision.activations == "bf16":
        raise InputError("miles' weight sync does not recognise a weights-only NVFP4 checkpoint.")
    if precision.weight_block != "1x16":
        raise InputError("miles' weight sync always uses 1x16 blocks. Set 'weight_block: 1x16'.")
    sync = Settings(args=_spared_by_sync(request, precision), notes=[_CHECKPOINT_NOTES[precision.format]])
    if precision.format == "mxfp8":
        native = native_plan(replace(request, pipeline_stages=1), remedy="")
        if native and native.names_layers:
            raise InputError(f"miles' MXFP8 sync spares layers at the two ends only. {USE_PLUGIN}")
        return native_settings(request, remedy="") + replace(engine, files={}, notes=[]) + sync
    return native_settings(request, remedy=USE_PLUGIN) + engine + sync + Settings(warnings=[SCALE_WARNING])


def _as_miles_flags(words: list[str]) -> list[str]:
    # miles derives SGLang's tensor-parallel size from its own flag.
    renamed = {"--tp-size": "--rollout-num-gpus-per-engine"}
    return [renamed.get(word, f"--sglang-{word[2:]}") if word.startswith("--") else word for word in words]


def _spared_by_sync(request: Request, precision: Precision) -> list[str]:
    """miles quantizes every shared expert, and in MXFP8 every linear, unless told not to."""
    shapes = request.shapes
    spared = [
        linear
        for linear in shapes.linears
        if linear.megatron_path
        and not (linear.routed or linear.mtp or precision_of(request.plan, linear).quantized)
        if precision.format == "mxfp8" or str(linear.module).startswith("shared_experts")
    ]
    if not spared:
        return []
    stored = [linear.name.removeprefix(shapes.layer_names[linear.layer or 0]) + "." for linear in spared]
    trained = [f".{linear.megatron_path}" for linear in spared]
    if precision.format == "mxfp8":
        # Megatron forks name attention's linears differently, so spare the whole block.
        trained = [".self_attention." if ".self_attention." in name else name for name in trained]
        stored += [f"{name}." for name in shapes.mtp_layer_names]
        trained += ["mtp."] * bool(shapes.mtp_layer_names)
    return [
        *("--extra-high-precision-layers-hf", *dict.fromkeys(stored)),
        *("--extra-high-precision-layers-megatron", *dict.fromkeys(trained)),
    ]
