"""One plan, spelt for one target."""

import warnings
from collections.abc import Callable
from dataclasses import fields, replace

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.recipe import BF16, Precision, PrecisionPlan
from megatron_nvfp4.recipe.loading import shipped_recipes
from megatron_nvfp4.targets.bitwise import bitwise_settings, is_bitwise_by_default
from megatron_nvfp4.targets.engine import LIVE_UPDATES
from megatron_nvfp4.targets.limits import Setup, require_within_limits
from megatron_nvfp4.targets.megatron import emit_megatron
from megatron_nvfp4.targets.miles import emit_miles
from megatron_nvfp4.targets.nemo_rl import emit_nemo_rl
from megatron_nvfp4.targets.settings import Request, Settings
from megatron_nvfp4.targets.sglang import emit_sglang, emit_sglang_online
from megatron_nvfp4.targets.verl import emit_verl
from megatron_nvfp4.targets.vllm import emit_vllm

TARGETS: dict[str, Callable[[Request], Settings]] = {
    "megatron": emit_megatron,
    "miles": emit_miles,
    "nemo-rl": emit_nemo_rl,
    "sglang": emit_sglang,
    "sglang-online": emit_sglang_online,
    "verl": emit_verl,
    "vllm": emit_vllm,
}
FRAMEWORKS = ("miles", "nemo-rl", "verl")


def emit(target: str, request: Request) -> Settings:
    """Refuses what the target cannot express, with the reason and the nearest shipped recipe that it can."""
    name = target.strip().lower()
    if name not in TARGETS:
        raise InputError(f"'{target}' is an unknown target. {suggest(name, TARGETS)}")
    if request.plugin and name == "sglang-online":
        raise InputError("sglang-online is SGLang's own quantizer. With --plugin, use --for sglang.")
    _check_attention_groups(name, request)
    bitwise = is_bitwise_by_default(name, request) if request.bitwise is None else request.bitwise
    _require_our_cache(name, request)
    request = replace(request, bitwise=bitwise)
    more = bitwise_settings(name, request) if bitwise else Settings()
    if name in ("sglang", "vllm"):
        more += LIVE_UPDATES
    try:
        return TARGETS[name](request) + more + _hardware_notice(name, request)
    except InputError as refusal:
        nearest = _nearest_recipe(TARGETS[name], request)
        hint = f"\nThe nearest recipe that works there is {nearest}." if nearest else ""
        raise InputError(
            f"{name} cannot run '{request.plan.recipe.name}' on this model. {refusal}{hint}"
        ) from None


def _check_attention_groups(target: str, request: Request) -> None:
    if request.attention_groups > 1 and not (target == "sglang" and request.plugin):
        raise InputError("--attn-dp-size changes only the settings of --for sglang --plugin. Leave it out.")
    if request.engine_gpus % request.attention_groups:
        raise InputError(
            f"--attn-dp-size is {request.attention_groups}, which does not divide --engine-gpus "
            f"({request.engine_gpus}). Change one of them."
        )


def _require_our_cache(target: str, request: Request) -> None:
    if target in FRAMEWORKS:
        require_within_limits(Setup(plan=request.plan, other_tool=target))
    elif not request.plugin:
        require_within_limits(Setup(plan=request.plan, other_tool=f"{target} without --plugin"))
    require_within_limits(Setup(plan=request.plan, shapes=request.shapes))


def _hardware_notice(target: str, request: Request) -> Settings:
    """SGLang's settings name the back end that needs it, and vLLM's Marlin runs weights alone anywhere."""
    quantizes_inputs = any(precision.numerics.activations for precision in request.plan.precisions())
    if request.plugin or not quantizes_inputs or target not in ("megatron", "miles", "nemo-rl", "vllm"):
        return Settings()
    return Settings(
        notes=["These settings need Blackwell GPUs. For older ones, such as H100s, add --plugin."]
    )


def _nearest_recipe(target: Callable[[Request], Settings], request: Request) -> str | None:
    plans = []
    for name in shipped_recipes():
        try:
            with warnings.catch_warnings(action="ignore"):
                plans.append(plan_model(name, request.shapes))
        except InputError:
            continue
    plans = [plan for plan in plans if not plan.cache_formats]
    for plan in sorted(plans, key=lambda plan: (_distance(request.plan, plan), len(plan.recipe.name))):
        try:
            target(replace(request, plan=plan))
        except InputError:
            continue
        return plan.recipe.name
    return None


def _distance(wanted: PrecisionPlan, other: PrecisionPlan) -> tuple[bool, int, int]:
    """A change of format counts most, then each setting, then each module that changes."""
    first, second = _main_precision(wanted), _main_precision(other)
    ignored = {"name", "activation_four_over_six"} if first.activations == "bf16" else {"name"}
    names = [field.name for field in fields(Precision) if field.name not in ignored]
    settings = sum(getattr(first, name) != getattr(second, name) for name in names)
    modules = sum(
        a.quantized != b.quantized for (_, a), (_, b) in zip(wanted.items(), other.items(), strict=True)
    )
    return (False, settings, modules) if first.format == second.format else (True, 0, modules)


def _main_precision(plan: PrecisionPlan) -> Precision:
    return next((precision for _, precision in plan.items() if precision.quantized), BF16)
