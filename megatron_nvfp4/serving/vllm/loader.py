"""Builds vLLM's model under the recipe, whichever of its loaders runs, and takes charge of its weights."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.serving.served_model import ServedModel, quantizes_without_flag
from megatron_nvfp4.serving.served_weights import ServedWeights
from megatron_nvfp4.serving.vllm import versions
from megatron_nvfp4.serving.vllm.methods import RecipeConfig, RecipeExperts, RecipeLinear
from megatron_nvfp4.targets.bitwise import bitwise_from_environment
from megatron_nvfp4.targets.engine import PLUGIN
from megatron_nvfp4.targets.settings import BITWISE_VARIABLE


class SafetensorsLoader(DefaultModelLoader):
    """`--load-format megatron_nvfp4`."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="safetensors"))


def build_model(stock: Callable[..., nn.Module], *, vllm_config: Any, **options: Any) -> nn.Module:
    config, model_config = vllm_config.quant_config, vllm_config.model_config
    if config is None and quantizes_without_flag(model_config.model):
        config = vllm_config.quant_config = RecipeConfig()
    if not isinstance(config, RecipeConfig):
        return stock(vllm_config=vllm_config, **options)
    config.serve(served := ServedModel.read(model_config.model, versions.engine_of(vllm_config)))
    # Part of the key of torch.compile's cache, which would otherwise serve another recipe's graph.
    vllm_config.additional_config[PLUGIN] = served.forward_numerics
    model = stock(vllm_config=vllm_config, **options)
    if bitwise_from_environment():
        if versions.is_before_0_35():
            raise InputError(f"Bitwise mode needs vLLM {versions.TESTED[-1]}. Unset {BITWISE_VARIABLE}.")
        from megatron_nvfp4.serving.vllm.bitwise import install

        install(model, served.shapes, vllm_config)
    setattr(model, PLUGIN, VllmWeights(model, config, model_config))
    return model


class VllmWeights(ServedWeights):
    def __init__(self, model: Any, config: RecipeConfig, model_config: Any) -> None:
        place = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        super().__init__(model, config, lambda module: place, place[0])
        self._model, self._model_config, self.bitwise = model, model_config, bitwise_from_environment()
        self._restorers = [
            versions.keep_out_of_reloads(layer)
            for layer in model.modules()
            if isinstance(getattr(layer, "quant_method", None), RecipeExperts | RecipeLinear)
        ]
        # Of all that a step calls in the model, only this runs outside CUDA graphs and compiled code.
        self._stock_logits, model.compute_logits = model.compute_logits, self._compute_logits
        config.after_loading = self._after_loading
        versions.on_discarding_sleep(self.discard)

    def load(self, weights: Iterable[tuple[str, Tensor]], *arguments: Any, **options: Any) -> Any:
        for restore in self._restorers:
            restore()
        return super().load(weights, *arguments, **options)

    def after_writing(self) -> None:
        process_weights_after_loading(self._model, self._model_config, self.parameter_map.device)

    def _after_loading(self) -> None:
        """verl and NeMo-RL end an update with vLLM's post-processing, so the update itself fails."""
        self.start()
        if self.end_update():
            self.require_servable()

    def _compute_logits(self, *arguments: Any, **options: Any) -> Any:
        self.start()
        self.require_servable()
        return self._stock_logits(*arguments, **options)
