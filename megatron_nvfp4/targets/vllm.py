"""vLLM, on a packed checkpoint."""

import json

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.recipe import Precision
from megatron_nvfp4.targets import flashinfer
from megatron_nvfp4.targets.engine import packed_checkpoint, served_precision, through_plugin
from megatron_nvfp4.targets.settings import ENGINE_VARIABLE, Request, Settings

_WORKER_EXTENSION = "megatron_nvfp4.serving.vllm.worker.Updates"


def emit_vllm(request: Request) -> Settings:
    args = ["--dtype", "bfloat16", "--kv-cache-dtype", "bfloat16"]
    args += ["--tensor-parallel-size", str(request.engine_gpus), "--enable-expert-parallel"]
    args += ["--logprobs-mode", "processed_logprobs"]  # or they leave the temperature out
    if request.plugin:
        args += ["--worker-extension-cls", _WORKER_EXTENSION]
        note = "For live updates, also set VLLM_SERVER_DEV_MODE=1."
        own = Settings(env={ENGINE_VARIABLE: "vllm"}, args=args, notes=[note])
        return through_plugin("vllm", request) + own
    precision = served_precision(request)
    if precision is None:
        return Settings(env={ENGINE_VARIABLE: "vllm"}, args=args)
    if precision.format == "nvfp4":
        args += ["--moe-backend", "marlin" if precision.activations == "bf16" else "flashinfer_trtllm"]
        if precision.activations == "per_token":
            args += ["--quantization-config", json.dumps({"moe": {"activation": "nvfp4_per_token"}})]
    return Settings(env=variables(precision), args=args) + packed_checkpoint(request, precision)


def variables(precision: Precision) -> dict[str, str]:
    if precision.activation_four_over_six:
        raise InputError(
            "vLLM has no option for 4/6 on activations, and fixes their scale bound at 448. "
            "Set 'apply_to: weights'."
        )
    return {ENGINE_VARIABLE: "vllm", **flashinfer.variables(precision)}
