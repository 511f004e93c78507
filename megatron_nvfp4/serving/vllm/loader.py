"""Builds and loads vLLM's model under the recipe, and gives it the receiving end of the weight sync."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.serving.checked_load import CheckedLoad
from megatron_nvfp4.serving.holdings import Holdings
from megatron_nvfp4.serving.receiver import Receiver
from megatron_nvfp4.serving.served_model import ServedModel
from megatron_nvfp4.serving.vllm.methods import RecipeConfig
from megatron_nvfp4.targets.engine import PLUGIN


class RecipeLoader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="safetensors"))

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        if not isinstance(vllm_config.quant_config, RecipeConfig):
            raise InputError(f"--load-format {PLUGIN} goes with --quantization {PLUGIN}. Add that.")
        _require_servable_layout(vllm_config)
        place = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        served = vllm_config.quant_config.served = ServedModel.read(model_config.model, place[1])
        model = super().create_model(vllm_config, model_config, prefix)
        self._holdings = Holdings(model, served, lambda module: place)
        self._load = CheckedLoad(self._holdings, served)
        receiver = Receiver(self._holdings, served, _Host(model, model_config, place[0]))
        setattr(model, PLUGIN, receiver)
        return model

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        getattr(model, PLUGIN).forget()
        return self._load.sift(super().get_all_weights(model_config, model))

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        self._load.require_complete()
        self._holdings.problems += [f"vLLM's loader rearranges {name}" for name in self._load.rearranged()]


class _Host:
    """vLLM has no way to make a model refuse, so only its pause keeps requests from mixed weights."""

    def __init__(self, model: nn.Module, model_config: Any, rank: int) -> None:
        self._model, self._model_config, self.rank = model, model_config, rank
        self._device = next(model.parameters()).device

    def before_writing(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def after_writing(self) -> None:
        process_weights_after_loading(self._model, self._model_config, self._device)

    def release(self) -> None:
        pass


def _require_servable_layout(config: Any) -> None:
    parallel = config.parallel_config
    refusals = {
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--enable-eplb": parallel.enable_eplb,
        "--expert-placement-strategy": parallel.expert_placement_strategy != "linear",
        "--enable-lora": config.lora_config is not None,
        "--speculative-config": config.speculative_config is not None,
    }
    for flag, given in refusals.items():
        if given:
            raise InputError(f"--quantization {PLUGIN} cannot run with {flag}. Leave that flag out.")
