"""Engine settings that undo a recipe without touching its quantizers."""

from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.sampler import Sampler
from megatron_nvfp4.audit.side import CHECKPOINT, Formats, Side, describe_linears
from megatron_nvfp4.formats import FORMATS
from megatron_nvfp4.targets import flashinfer, sglang

_PER_TOKEN_BACKENDS = {
    "sglang": ("flashinfer_trtllm_routed", "flashinfer_trtllm", "flashinfer_cutedsl"),
    "vllm": ("flashinfer_trtllm",),
}


def check_method(sampler: Sampler, sides: list[Side], report: Report) -> None:
    """`sides` ends with the sampler's own."""
    asked = sampler.format
    if (dtype := sampler.launch.choice("--dtype")) not in (None, "auto", "bfloat16", "bf16"):
        report.warning("dtype", f"The sampler computes in {dtype}, not in BF16. Pass --dtype bfloat16.")
    if asked not in (None, "bf16", *FORMATS):
        report.warning(
            "unread",
            f"The sampler quantizes with {sampler.method}, and audit compares only the quantizers of NVFP4 "
            "and MXFP8. Compare it with the trainer's yourself.",
        )
    if asked in (None, "bf16") or sides[-1].formats is not None:
        return  # its layers are compared one by one
    for side in sides:
        known = side.formats is not None and {*side.formats.values()} <= {"bf16", *FORMATS}
        # An engine may quantize a BF16 checkpoint as it loads.
        if known and not side.uses(str(asked)) and not (side.name == CHECKPOINT and _is_plain(side)):
            report.add(
                "error" if sampler.flags_known else "warning",
                "layer-map",
                f"The sampler quantizes with {sampler.method}, but {side.name} has nothing in that format, "
                "so they compute different functions. Take both sides' settings from `emit`.",
            )


def _is_plain(side: Side) -> bool:
    return {*(side.formats or {}).values()} == {"bf16"}


def check_nvfp4_backend(sampler: Sampler, report: Report) -> None:
    if sampler.plugin or sampler.format not in (None, "nvfp4"):
        return
    if sampler.engine == "vllm" and sampler.env.get(flashinfer.FOUR_OVER_SIX) == "1":
        report.add(
            "error" if sampler.env.get(flashinfer.USE_256) == "1" else "warning",
            "vllm-four-over-six",
            f"{flashinfer.FOUR_OVER_SIX}=1, but vLLM has no option for 4/6 on activations and fixes their "
            "scale bound at 448. Unset it, and train with nvfp4-rl-vllm.",
        )
    if not sampler.flags_known:
        report.note(
            "The sampler's MoE back end, KV cache and parallel sizes were not checked: give its flags."
        )
        return
    if sampler.engine == "vllm":
        flag, per_token = "--moe-backend", sampler.vllm_per_token
    else:
        flag, per_token = (
            "--moe-runner-backend",
            sampler.online or sampler.variables.sglang_switch(sglang.PER_TOKEN),
        )
    good = _PER_TOKEN_BACKENDS[sampler.engine]
    over_deepep = (
        sampler.backend == "flashinfer_cutedsl" and sampler.launch.choice("--moe-a2a-backend") == "deepep"
    )
    if sampler.backend == "triton":
        report.error(
            "moe-backend", f"The engine's triton back end has no NVFP4 experts. Use {flag} {good[0]}."
        )
        return
    if not per_token or (sampler.backend in good and not over_deepep):
        return
    if sampler.backend != "auto":
        what = "ignores them and keeps 16-bit activations" if sampler.backend == "marlin" else "refuses them"
        report.error(
            "moe-backend",
            f"The sampler asks for per-token scales, but {sampler.backend}{' over DeepEP' * over_deepep} "
            f"{what}. Use {flag} {good[0]}.",
        )
    elif sampler.engine == "sglang":
        report.warning(
            "moe-backend",
            f"{flag} is left to SGLang, which before Blackwell picks marlin and silently ignores per-token "
            f"scales. Pass {flag} {good[0]}.",
        )


def check_shared_expert_fusion(sampler: Sampler, formats: Formats, report: Report) -> None:
    shared = {found for linear, found in formats.items() if str(linear.module).startswith("shared_experts")}
    routed = {found for linear, found in formats.items() if linear.routed}
    launch = sampler.launch
    if sampler.engine != "sglang" or not sampler.flags_known or "bf16" not in shared or routed == {"bf16"}:
        return
    enforced = launch.has("--enforce-shared-experts-fusion", "--enable-waterfill")
    if enforced or not launch.has("--disable-shared-experts-fusion"):
        report.add(
            "error" if enforced else "warning",
            "shared-expert-fusion",
            f"SGLang {'will' if enforced else 'may'} fuse the BF16 shared expert into the quantized routed "
            "ones, and so quantize it. Pass --disable-shared-experts-fusion, and no flag that enforces "
            "fusion.",
        )


def check_other_linears(sampler: Sampler, side: Side, formats: Formats, report: Report) -> None:
    scales = [
        quantizer["activation scales"].value
        for quantizer in side.quantizers
        if "activation scales" in quantizer
    ]
    own_kernels = sampler.engine == "sglang" and not sampler.plugin
    if own_kernels and "per_token" in scales and sglang.has_dense_experts(sampler.shapes):
        report.warning("static-scale", sglang.DENSE_EXPERTS_WARNING)
    others = [linear for linear, found in formats.items() if found == "nvfp4" and not linear.routed]
    if others and "per_token" in scales and not (sampler.online or sampler.plugin):
        report.warning(
            "static-scale",
            "The sampler has per-token scales for routed experts only, and uses the checkpoint's fixed "
            f"input_scale for {describe_linears(others, sampler.shapes)}. No trainer can match that. "
            "Keep those in BF16.",
        )


def check_kv_cache(sampler: Sampler | None, declared_quantized: bool, report: Report) -> None:
    known = sampler is not None and sampler.flags_known
    dtype = (sampler.launch.choice("--kv-cache-dtype") if sampler else None) or "auto"
    fix = "Pass --kv-cache-dtype bfloat16."
    if dtype == "auto" and declared_quantized:
        report.add(
            "error" if known else "warning",
            "kv-cache",
            "The checkpoint declares an FP8 KV cache, which an engine adopts when --kv-cache-dtype is "
            f"omitted, with scales of 1 if none are stored. The trainer's attention is BF16. {fix}",
        )
    elif dtype not in ("auto", "bf16", "bfloat16"):
        report.warning(
            "kv-cache",
            f"The sampler's KV cache is {dtype} and the trainer's attention is BF16, which widens the gap "
            f"between their log-probabilities. {fix}",
        )
    elif dtype == "auto" and sampler and known and _defaults_to_fp8_cache(sampler):
        report.warning("kv-cache", f"On Blackwell, SGLang gives sparse attention an FP8 KV cache. {fix}")


def _defaults_to_fp8_cache(sampler: Sampler) -> bool:
    return sampler.engine == "sglang" and any(".indexer." in linear.name for linear in sampler.shapes.linears)
