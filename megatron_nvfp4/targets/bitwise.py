"""What each side needs for bitwise mode."""

import os
from collections.abc import Mapping

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.targets.limits import (
    BITWISE_FAMILIES_WITH_IMAGES,
    GATED_DELTA_FAMILIES,
    NO_PREFILL_GRAPHS,
    STATE_TYPE,
    TEXT_ONLY,
    Setup,
    refusals,
    require_within_limits,
)
from megatron_nvfp4.targets.settings import BITWISE_VARIABLE, Request, Settings, is_switched_on


def bitwise_settings(target: str, request: Request) -> Settings:
    """Added to those of the target's plugin."""
    if not request.plugin or target not in ("megatron", "sglang", "vllm"):
        raise InputError("Bitwise mode needs --plugin, and the target megatron, sglang or vllm.")
    require_within_limits(_setup(target, request))
    if target == "megatron":
        return Settings(env={BITWISE_VARIABLE: "1"}, args=["--moe-token-dispatcher-type", "alltoall"])
    if target == "vllm":
        return Settings(env={BITWISE_VARIABLE: "1"}, args=vllm_flags(request.shapes))
    note = "These include bitwise mode's half for the engine. With --no-bitwise it keeps its own attention."
    settings = Settings(env={BITWISE_VARIABLE: "1"}, args=[NO_PREFILL_GRAPHS], notes=[note])
    if request.shapes.model_type in GATED_DELTA_FAMILIES:
        settings += Settings(args=[STATE_TYPE, "float32"])  # whatever the model's config asks for
    if request.shapes.model_type in BITWISE_FAMILIES_WITH_IMAGES:
        settings += Settings(args=[TEXT_ONLY], notes=["In bitwise mode the server takes no images."])
    return settings


def vllm_attention(shapes: ModelShapes) -> str:
    """The back end whose description of a batch the mode reads."""
    return "TRITON_MLA" if shapes.text_config.get("kv_lora_rank") else "TRITON_ATTN"


def vllm_flags(shapes: ModelShapes) -> list[str]:
    return [
        "--attention-backend",
        vllm_attention(shapes),
        "-cc.mode=0",
        "-cc.cudagraph_mode=FULL_DECODE_ONLY",
    ]


def is_bitwise_by_default(target: str, request: Request) -> bool:
    """vLLM must be asked for it, since only its newest release has the mode, and only without compiling."""
    return request.plugin and target == "sglang" and not any(refusals(_setup(target, request)))


def _setup(target: str, request: Request) -> Setup:
    """A trainer in bitwise mode samples from SGLang."""
    engine = request.engine("sglang" if target == "megatron" else target)
    return Setup(plan=request.plan, shapes=request.shapes, bitwise=True, engine=engine)


def bitwise_from_environment(variables: Mapping[str, str] = os.environ) -> bool:
    return is_switched_on(BITWISE_VARIABLE, variables)
