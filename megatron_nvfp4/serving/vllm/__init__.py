"""Adds `--quantization megatron_nvfp4` to vLLM, which calls `register` in each of its processes."""

from megatron_nvfp4.serving.signatures import register_or_stop
from megatron_nvfp4.serving.vllm.versions import RELIED_ON, TESTED, wrap_model_building
from megatron_nvfp4.targets.engine import PLUGIN


def register() -> None:
    register_or_stop("vLLM", TESTED, lambda: RELIED_ON, _register)


def _register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.model_loader import register_model_loader

    from megatron_nvfp4.serving.vllm.loader import SafetensorsLoader, build_model
    from megatron_nvfp4.serving.vllm.methods import RecipeConfig

    wrap_model_building(build_model)
    register_model_loader(PLUGIN)(SafetensorsLoader)
    register_quantization_config(PLUGIN)(RecipeConfig)
