"""What the serving plugin, bitwise mode and a quantized KV cache refuse. Every command asks here.

To lift a limit, delete its row and its example in tests/targets/test_limits.py. What only a built module
shows is checked where that module is built.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_nvfp4.errors import Refusal
from megatron_nvfp4.models.architecture import untrained_settings
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.planning import cut_blocks, head_width, quantized_linears
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan

GATED_DELTA_FAMILIES = ("qwen3_next", "qwen3_5_moe_text", "qwen3_5_moe")
BITWISE_FAMILIES = (
    *("qwen3_moe", "qwen2_moe", "granitemoe", "mixtral", "glm4_moe"),
    *("glm4_moe_lite", "deepseek_v2", "deepseek_v3", "kimi_k2"),
    *GATED_DELTA_FAMILIES,
)
BITWISE_FAMILIES_IN_VLLM = (
    *("qwen3_moe", "granitemoe", "mixtral", "glm4_moe"),
    *("glm4_moe_lite", "deepseek_v2", "deepseek_v3", "kimi_k2"),
)
BITWISE_FAMILIES_WITH_IMAGES = ("qwen3_5_moe",)
CACHE_FAMILIES = ("qwen3_moe", "qwen2_moe", "granitemoe", "mixtral", "glm4_moe")
FAMILIES_WITHOUT_ATTENTION_GROUPS = ("granitemoe", "mixtral")
WIDEST_CACHED_HEAD = 128
ATTENTION_GROUPS = "--attn-dp-size"
NO_PREFILL_GRAPHS = "--disable-prefill-cuda-graph"
STATE_TYPE, TEXT_ONLY = "--mamba-ssm-dtype", "--disable-multimodal"


@dataclass(frozen=True)
class Engine:
    """A server with the serving plugin."""

    kind: str = "sglang"
    gpus: int = 1
    flags: Mapping[str, object] = field(default_factory=dict)
    """Each one's value, as it was written or as the engine parsed it."""

    @property
    def attention_groups(self) -> int:
        groups = str(self.flags.get(ATTENTION_GROUPS))
        return max(int(groups), 1) if groups.isdecimal() else 1

    def gpus_sharing(self, module: str) -> int:
        """Under data-parallel attention, each group of GPUs has the whole attention."""
        return max(self.gpus // self.attention_groups, 1) if module.startswith("attention") else self.gpus


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that a caller knows. What it leaves out is never a reason to refuse."""

    plan: PrecisionPlan | None = None
    shapes: ModelShapes | None = None
    bitwise: bool = False
    backend: str = "auto"
    trainer: Parallelism = field(default_factory=Parallelism)
    engine: Engine | None = None
    other_tool: str | None = None
    """A framework, or a trainer or server without the plugin, that would compute or sample."""


@dataclass(frozen=True)
class Limit:
    name: str
    condition: Callable[[Any], object]
    """Given a `Setup`. A true result refuses, and fills the {} in the cause and the remedy."""
    cause: str
    remedy: str
    needs: tuple[str, ...] = ()
    """The fields of the `Setup` without which the condition cannot be told."""


def refusals(setup: Setup) -> Iterator[Refusal]:
    # In bitwise mode, the trainer and the built-in sampler fold those weights too.
    shared = PLUGIN_LIMITS if setup.engine else (_FOLDED_LINEAR,) * setup.bitwise
    of_cache = CACHE_LIMITS if setup.plan and setup.plan.cache_formats else ()
    for limit in (*of_cache, *shared, *BITWISE_LIMITS * setup.bitwise):
        if all(getattr(setup, name) for name in limit.needs) and (found := limit.condition(setup)):
            yield Refusal(limit.cause.format(found), limit.remedy.format(found))


def require_within_limits(setup: Setup) -> None:
    for refusal in refusals(setup):
        raise refusal


def limited_flags(kind: str) -> list[str]:
    """Those that some limit refuses in this engine, at some value."""
    names = (limit.name for limit in (*PLUGIN_LIMITS, *BITWISE_LIMITS, *CACHE_LIMITS))
    return [name.split()[-1] for name in names if f"{kind} --" in name]


def _sets(kind: str, flag: str, *harmless: str) -> Callable[[Any], bool]:
    unset = ("none", "false", "[]", *harmless)
    return lambda s: s.engine.kind == kind and str(s.engine.flags.get(flag)).lower() not in unset


def _flag(kind: str, flag: str, reason: str, *harmless: str) -> Limit:
    cause = f"The serving plugin cannot run with {flag}: {reason}"
    return Limit(f"{kind} {flag}", _sets(kind, flag, *harmless), cause, "Leave that flag out")


def _bitwise(name: str, condition: Callable[[Any], object], what: str, remedy: str, *needs: str) -> Limit:
    remedy = f"{remedy}, or turn bitwise off" if remedy else "Turn bitwise off"
    return Limit(f"bitwise {name}", condition, f"Bitwise mode does not cover {what}", remedy, needs)


def _cache(name: str, condition: Callable[[Any], object], what: str, remedy: str, *needs: str) -> Limit:
    remedy = f"{remedy}, or keep kv_cache in bf16" if remedy else "Keep kv_cache in bf16, as nvfp4-rl does"
    cause = f"The recipe quantizes kv_cache, and a quantized KV cache does not cover {what}"
    return Limit(f"cache {name}", condition, cause, remedy, needs)


def _cache_flag(flag: str, *harmless: str) -> Limit:
    what = f"{flag}, which stores or moves keys and values in a way of its own"
    return _cache(f"sglang {flag}", _sets("sglang", flag, *harmless), what, "Leave that flag out", "engine")


def _wide_heads(setup: Any) -> int | None:
    width = head_width(setup.shapes) if setup.shapes.model_type in CACHE_FAMILIES else 0
    return width if width > WIDEST_CACHED_HEAD else None


def _copied_key_heads(setup: Any) -> int | None:
    """A key is steered by all of its queries, so no rank may hold only some of them."""
    if setup.shapes.model_type not in CACHE_FAMILIES:
        return None
    heads, ranks = setup.shapes.formulas().count("key_width // head_size"), setup.trainer.tensor
    if setup.engine:
        ranks = max(ranks, setup.engine.gpus_sharing("attention"))
    return heads if ranks > heads and any(fmt.keys for fmt in setup.plan.cache_formats.values()) else None


def _has_other_experts(setup: Any) -> bool:
    routed = [linear for linear in setup.shapes.linears if linear.routed]
    fc1_parts = {linear.name.rpartition(".")[2] for linear in routed if linear.module == "routed_experts.fc1"}
    return bool(routed) and (len(fc1_parts) != 2 or any(linear.bias for linear in routed))


def _module_with_split_inputs(setup: Any) -> str | None:
    for linear, precision in quantized_linears(setup.plan, setup.shapes):
        inputs = precision.numerics.activations
        is_split = setup.engine.gpus_sharing(str(linear.module)) > 1 and not linear.routed
        if is_split and str(linear.module).endswith((".fc2", ".proj")) and inputs and inputs.has_outer_scale:
            return linear.module
    return None


def _folded_module(setup: Any) -> str | None:
    quantized = (linear for linear, _ in quantized_linears(setup.plan, setup.shapes))
    return next((linear.module for linear in quantized if linear.engine_name.endswith(".kv_b_proj")), None)


def _cut_block(setup: Any) -> str | None:
    for gpus in sorted({setup.engine.gpus_sharing("attention"), setup.engine.gpus}):
        for cut in cut_blocks(setup.plan, setup.shapes, Parallelism(tensor=gpus)):
            if setup.engine.gpus_sharing(cut.partition(":")[0]) == gpus:
                return cut
    return None


def _family_without_attention_groups(setup: Any) -> str | None:
    family = setup.shapes.model_type
    return (
        family if setup.engine.attention_groups > 1 and family in FAMILIES_WITHOUT_ATTENTION_GROUPS else None
    )


def _other_rotary(setup: Any) -> str | None:
    config = setup.shapes.text_config
    # transformers lets the older key win.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    return None if kind in ("default", "linear", "yarn") else kind


def _untrained_setting(setup: Any) -> str | None:
    """The decoder follows `train`'s description of a family."""
    return (
        next(untrained_settings(setup.shapes), None) if setup.shapes.model_type in BITWISE_FAMILIES else None
    )


def _family_outside_vllm(setup: Any) -> str | None:
    family = setup.shapes.model_type
    only_elsewhere = family in BITWISE_FAMILIES and family not in BITWISE_FAMILIES_IN_VLLM
    return family if setup.engine.kind == "vllm" and only_elsewhere else None


def _split_by(flag: str, *harmless: str, kind: str = "sglang") -> Limit:
    what = f"{flag}, which shares a layer out in a way of its own"
    return _bitwise(f"{kind} {flag}", _sets(kind, flag, *harmless), what, "Leave that flag out", "engine")


def _state_flag(flag: str, *harmless: str, remedy: str = "Leave that flag out") -> Limit:
    def condition(setup: Any) -> bool:
        return setup.shapes.model_type in GATED_DELTA_FAMILIES and _sets("sglang", flag, *harmless)(setup)

    what = f"{flag}, which rounds a gated delta layer's states or stores them in a way of its own"
    return _bitwise(f"sglang {flag}", condition, what, remedy, "engine", "shapes")


def _takes_images(setup: Any) -> bool:
    """Only a server, or its whole command line, tells that it lacks a flag."""
    takes = setup.engine.flags.get(TEXT_ONLY) is False or _sets("sglang", "--enable-multimodal")(setup)
    return takes and setup.shapes.model_type in BITWISE_FAMILIES_WITH_IMAGES


def _recipe_with_batch_scales(setup: Any) -> str | None:
    inputs = [precision.numerics.activations for precision in setup.plan.precisions()]
    return setup.plan.recipe.name if any(one and one.scales_whole_tensor for one in inputs) else None


_MOVES_EXPERTS, _MOVES_WEIGHTS = "it moves or copies experts", "it takes weights off the device"
_STAGES, _ADAPTERS = "a stage's answers do not reach the sync", "adapters are not in the recipe"

_FOLDED_LINEAR = Limit(
    "folded linear",
    _folded_module,
    "Engines fold latent attention's kv_b_proj into the queries and outputs, so its inputs are never "
    "quantized",
    "Keep {} in bf16",
    ("plan", "shapes"),
)

PLUGIN_LIMITS = (
    Limit(
        "other experts",
        _has_other_experts,
        "The serving plugin computes SwiGLU experts without biases, and this model has others",
        "Use the engine's own kernels",
        ("shapes",),
    ),
    Limit(
        "uneven experts",
        lambda s: s.shapes.experts % s.engine.gpus and s.shapes.experts,
        "{} experts do not divide among the engine's GPUs, so they would not stay whole",
        "Give each engine a number of GPUs that divides {}",
        ("shapes",),
    ),
    Limit(
        "split inputs",
        _module_with_split_inputs,
        "The engine's GPUs would each see a part of the input of {}, but a token's scale needs its whole row",
        "Keep that module in bf16, or give each engine one GPU",
        ("plan", "shapes"),
    ),
    _FOLDED_LINEAR,
    Limit("cut block", _cut_block, "{}", "Give each engine fewer GPUs", ("plan", "shapes")),
    Limit(
        "attention groups",
        _family_without_attention_groups,
        "SGLang splits the attention of {} over all of its GPUs, so that cannot be data-parallel",
        f"Leave {ATTENTION_GROUPS} out",
        ("shapes",),
    ),
    _flag("sglang", "--pp-size", _STAGES, "1"),
    _flag("sglang", "--moe-a2a-backend", "it hands tokens over in formats of its own"),
    _flag("sglang", "--moe-runner-backend", "the plugin is the runner", "auto", "triton"),
    _flag("sglang", "--moe-dp-size", _MOVES_EXPERTS, "1"),
    _flag("sglang", "--enable-eplb", _MOVES_EXPERTS),
    _flag("sglang", "--ep-num-redundant-experts", _MOVES_EXPERTS, "0"),
    _flag("sglang", "--init-expert-location", _MOVES_EXPERTS, "trivial"),
    _flag("sglang", "--enable-paged-experts", _MOVES_WEIGHTS),
    _flag("sglang", "--kt-weight-path", _MOVES_WEIGHTS),
    _flag("sglang", "--cpu-offload-gb", _MOVES_WEIGHTS, "0"),
    _flag("sglang", "--offload-group-size", _MOVES_WEIGHTS, "-1", "0"),
    _flag("sglang", "--enable-lora", _ADAPTERS),
    _flag("sglang", "--lora-paths", _ADAPTERS),
    _flag("vllm", "--pipeline-parallel-size", _STAGES, "1"),
    _flag("vllm", "--data-parallel-size", "it hands tokens over in formats of its own", "1"),
    _flag("vllm", "--enable-eplb", _MOVES_EXPERTS),
    _flag("vllm", "--expert-placement-strategy", _MOVES_EXPERTS, "linear"),
    _flag("vllm", "--enable-lora", _ADAPTERS),
    _flag("vllm", "--speculative-config", "a draft model is not in the recipe"),
)

BITWISE_LIMITS = (
    _bitwise(
        "family",
        lambda s: s.shapes.model_type not in BITWISE_FAMILIES and s.shapes.model_type,
        f"the family {{}}, only {', '.join(BITWISE_FAMILIES)}",
        "",
        "shapes",
    ),
    _bitwise("rotary", _other_rotary, "rotary embeddings of the type {}", "Use linear or YaRN", "shapes"),
    _bitwise("setting", _untrained_setting, "a model's config with {}", "Use a model without it", "shapes"),
    _bitwise(
        "batch scales",
        _recipe_with_batch_scales,
        "the per-tensor activation scales of '{}', which make a token depend on its batch",
        "Use per-token scales, as nvfp4-rl does",
        "plan",
    ),
    _bitwise(
        "te",
        lambda s: s.backend == "te",
        "the te back end, whose products no sampler shares",
        "Use auto or triton",
    ),
    _bitwise("vllm", _family_outside_vllm, "the family {} in vLLM", "Use SGLang", "engine", "shapes"),
    _split_by("--decode-context-parallel-size", "1", kind="vllm"),
    _split_by("--prefill-context-parallel-size", "1", kind="vllm"),
    _split_by("--attn-cp-size", "1"),
    _split_by("--dcp-size", "1"),
    _split_by("--dwdp-size", "1"),
    _split_by("--dense-dwdp-size", "1"),
    _split_by("--shared-experts-dwdp-size", "1"),
    _split_by("--lm-head-vp-size", "1"),
    _split_by("--enable-attn-tp-input-scattered"),
    _split_by("--enable-layernorm-sp"),
    _state_flag(STATE_TYPE, "float32", remedy="Set it to float32, whatever the model's config asks for"),
    _state_flag("--enable-linear-replayssm"),
    _state_flag("--enable-unified-memory"),
    _bitwise(
        "sglang --enable-multimodal",
        _takes_images,
        "images",
        f"Serve text with {TEXT_ONLY}",
        "engine",
        "shapes",
    ),
    _bitwise(
        "prefill graphs",
        lambda s: s.engine.flags.get(NO_PREFILL_GRAPHS) is False,
        "graphs of prefills",
        f"Add {NO_PREFILL_GRAPHS}",
        "engine",
    ),
    _bitwise(
        "speculative",
        _sets("sglang", "--speculative-algorithm"),
        "speculative decoding",
        "Leave --speculative-algorithm out",
        "engine",
    ),
)

# For a plan that quantizes some layer's cache.
CACHE_LIMITS = (
    _cache(
        "family",
        lambda s: s.shapes.model_type not in CACHE_FAMILIES and s.shapes.model_type,
        f"the family {{}}, only {', '.join(CACHE_FAMILIES)}, which have no latent or linear attention",
        "",
        "shapes",
    ),
    _cache(
        "wide heads", _wide_heads, f"heads of {{}} columns, only up to {WIDEST_CACHED_HEAD}", "", "shapes"
    ),
    _cache(
        "setting",
        lambda s: not s.bitwise and _untrained_setting(s),  # that mode has its own row
        "a model's config with {}",
        "Use a model without it",
        "shapes",
    ),
    _cache(
        "copied heads",
        _copied_key_heads,
        "more tensor-parallel ranks than the model's {} key-value heads",
        f"Use fewer, or SGLang's {ATTENTION_GROUPS}",
        "shapes",
    ),
    _cache("other tool", lambda s: s.other_tool, "{}", "Use this package's trainer and its SGLang plugin"),
    _cache("vllm", lambda s: s.engine.kind == "vllm", "vLLM", "Use SGLang", "engine"),
    _cache(
        "own attention",
        lambda s: s.engine.kind == "sglang" and not s.bitwise,
        "SGLang's own attention, which runs outside bitwise mode",
        "Turn bitwise on",
        "engine",
    ),
    _cache_flag("--kv-cache-dtype", "auto", "bf16", "bfloat16"),
    _cache_flag("--enable-hierarchical-cache"),
    _cache_flag("--enable-unified-memory"),
    _cache_flag("--enable-page-major-kv-layout"),
    _cache_flag("--enable-kv-cache-sharding"),
    _cache_flag("--disaggregation-mode", "null"),
)
