"""All that the plugin needs of vLLM's private code, and all that differs between its releases."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from megatron_nvfp4.targets.limits import Engine

TESTED = ("0.24.0", "0.25.1", "0.35.0")
_LOADERS = "vllm.model_executor.model_loader"
_EXPERTS = "vllm.model_executor.layers.fused_moe.fused_moe_method_base.FusedMoEMethodBase"
# Each function that the plugin wraps or calls, with the parameters that it passes or reads.
RELIED_ON = {
    f"{_LOADERS}.base_loader.initialize_model": ("vllm_config", "model_config", "prefix"),
    f"{_LOADERS}.utils.process_weights_after_loading": ("model", "target_device"),
    f"{_EXPERTS}.apply": ("layer", "x", "topk_weights", "topk_ids", "shared_experts"),
}


def is_before_0_35() -> bool:
    from vllm import __version_tuple__

    return __version_tuple__[:2] < (0, 35)


def engine_of(config: Any) -> Engine:
    parallel = config.parallel_config
    flags = {
        "--pipeline-parallel-size": parallel.pipeline_parallel_size,
        "--data-parallel-size": parallel.data_parallel_size,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size,
        "--enable-eplb": parallel.enable_eplb,
        "--expert-placement-strategy": parallel.expert_placement_strategy,
        "--enable-lora": config.lora_config is not None,
        "--speculative-config": config.speculative_config is not None,
    }
    return Engine("vllm", parallel.tensor_parallel_size, flags)


def wrap_model_building(around: Callable[..., Any]) -> None:
    """A loader of our own would not do, since frameworks choose the one that loads nothing."""
    from vllm.model_executor.model_loader import base_loader

    stock = base_loader.initialize_model
    base_loader.initialize_model = wraps(stock)(lambda **options: around(stock, **options))


def on_discarding_sleep(discarded: Callable[[], None]) -> None:
    from vllm.v1.worker.gpu_worker import Worker

    stock = Worker.sleep

    @wraps(stock)
    def sleep(worker: Any, level: int = 1, *arguments: Any, **options: Any) -> Any:
        if level == 2:
            discarded()
        return stock(worker, level, *arguments, **options)

    Worker.sleep = sleep


def keep_out_of_reloads(layer: Any) -> Callable[[], None]:
    """During its own updates vLLM swaps a layer's tensors for empty ones. The result brings ours back."""
    layer._skip_layerwise_reload = True  # 0.24 and 0.25 ignore this
    parameters = {name: one for name, one in layer._parameters.items() if name != "bias"}
    buffers, first = dict(layer._buffers), next(iter(parameters))

    def restore() -> None:
        if layer._parameters[first].is_meta:
            layer._parameters.update(parameters)
            layer._buffers.update(buffers)

    return restore
