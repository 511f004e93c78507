"""Adds `--quantization megatron_nvfp4` and its loader to vLLM, which calls `register` in each process."""

from megatron_nvfp4.serving.signatures import fits_the_plugin
from megatron_nvfp4.targets.engine import PLUGIN

_LOADER = "vllm.model_executor.model_loader.default_loader.DefaultModelLoader"
_EXPERTS = "vllm.model_executor.layers.fused_moe.fused_moe_method_base.FusedMoEMethodBase"
_RELIED_ON = {
    f"{_LOADER}.create_model": ("vllm_config", "model_config", "prefix"),
    f"{_LOADER}.load_weights": ("model", "model_config"),
    f"{_EXPERTS}.apply": ("layer", "x", "topk_weights", "topk_ids", "shared_experts"),
    "vllm.model_executor.model_loader.utils.process_weights_after_loading": ("model", "target_device"),
}


def register() -> None:
    if not fits_the_plugin("vLLM", "0.35.0", _RELIED_ON):
        return
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.model_loader import register_model_loader

    from megatron_nvfp4.serving.vllm.loader import RecipeLoader
    from megatron_nvfp4.serving.vllm.methods import RecipeConfig

    register_model_loader(PLUGIN)(RecipeLoader)
    register_quantization_config(PLUGIN)(RecipeConfig)
