"""The plugin's hooks into SGLang. Each passes straight through for a model that is not the plugin's."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import nn

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.planning import cache_bytes
from megatron_nvfp4.serving.served_model import ServedModel, quantizes_without_flag
from megatron_nvfp4.serving.served_weights import ServedWeights
from megatron_nvfp4.serving.sglang import versions
from megatron_nvfp4.serving.sglang.methods import RecipeConfig
from megatron_nvfp4.targets.bitwise import bitwise_from_environment
from megatron_nvfp4.targets.engine import CONFIRM_ACTION, PLUGIN
from megatron_nvfp4.targets.limits import BITWISE_FAMILIES_WITH_IMAGES
from megatron_nvfp4.targets.settings import BITWISE_VARIABLE

_logger = logging.getLogger(__name__)


def choose_model_class(original: Callable[..., Any], model_config: Any) -> Any:
    """Under a quantization that it does not know, SGLang would build Mixtral's experts as dense linears."""
    if model_config.quantization != PLUGIN:
        return original(model_config)
    with patch.object(model_config, "quantization", None):
        return original(model_config)


def build_model(
    original: Callable[..., nn.Module], model_config: Any, load_config: Any, quant_config: Any = None
) -> nn.Module:
    if model_config.is_draft_model:
        return original(model_config, load_config, quant_config)
    if quant_config is None and quantizes_without_flag(model_config.model_path):
        quant_config = RecipeConfig()
    if not isinstance(quant_config, RecipeConfig):
        return original(model_config, load_config, quant_config)
    if bitwise_from_environment() and versions.is_before_1_0():
        raise InputError(f"Bitwise mode needs SGLang {versions.TESTED[-1]}. Unset {BITWISE_VARIABLE}.")
    quant_config.serve(ServedModel.read(model_config.model_path, versions.this_engine()))
    model = original(model_config, load_config, quant_config)
    if bitwise_from_environment():
        from megatron_nvfp4.serving.sglang.bitwise import prepare

        prepare(model)
    model.add_module(PLUGIN, SGLangWeights(model, quant_config))
    return model


def after_first_load(original: Callable[..., Any], runner: Any, *arguments: Any, **options: Any) -> Any:
    result = original(runner, *arguments, **options)
    if weights := getattr(runner.model, PLUGIN, None):
        weights.start_in(runner)
    return result


def load_checkpoint(original: Callable[..., Any], model: nn.Module, *arguments: Any, **options: Any) -> Any:
    if weights := getattr(model, PLUGIN, None):
        weights.begin_checkpoint()
    return original(model, *arguments, **options)


def forward(original: Callable[..., Any], runner: Any, *arguments: Any, **options: Any) -> Any:
    if weights := getattr(runner.model, PLUGIN, None):
        weights.require_servable()
    return original(runner, *arguments, **options)


def check_request(
    original: Callable[..., Any], manager: Any, request: Any, *arguments: Any, **options: Any
) -> Any:
    """A server that was told to serve only text would answer as if the request had no image."""
    family = manager.model_config.hf_config.model_type
    if family in BITWISE_FAMILIES_WITH_IMAGES and bitwise_from_environment() and request.contains_mm_input():
        # SGLang answers this type of error with status 400.
        raise ValueError(
            "Bitwise mode does not cover images. Send text, or start the server without the mode."
        )
    return original(manager, request, *arguments, **options)


def token_bytes(original: Callable[..., int], sizer: Any, cache: Any, *arguments: Any, **options: Any) -> int:
    """From these SGLang works out how many tokens its memory holds. `cache` configures this rank's pool."""
    in_bf16, served = original(sizer, cache, *arguments, **options), _with_quantized_cache(cache.model)
    if served is None:
        return in_bf16
    return -(-in_bf16 * cache_bytes(served.plan, served.shapes) // cache_bytes(None, served.shapes))


def build_pool(original: Callable[..., Any], cache: Any, **options: Any) -> Any:
    if served := _with_quantized_cache(cache.model):
        from megatron_nvfp4.serving.sglang.bitwise.cache_pool import PackedPool

        options["mha_pool_class"] = partial(PackedPool, served.plan.cache_formats)
    return original(cache, **options)


def _with_quantized_cache(model: nn.Module) -> ServedModel | None:
    weights = getattr(model, PLUGIN, None)
    return weights.served if weights and weights.served.plan.cache_formats else None


def before_sleep(original: Callable[..., Any], model: nn.Module) -> Any:
    weights = getattr(model, PLUGIN, None)
    frees, keeps = map(versions.setting, ("--enable-memory-saver", "--enable-weights-cpu-backup"))
    if weights and frees and not keeps:
        weights.discard()
    return original(model)


def check_weights(
    original: Callable[..., Any], runner: Any, action: str, *arguments: Any, **options: Any
) -> Any:
    """New actions of /weights_checker, the admin route that reaches every rank and brings back answers."""
    if action == CONFIRM_ACTION and hasattr(runner.model, PLUGIN):
        return getattr(runner.model, PLUGIN).require_servable()
    if action != PLUGIN or not hasattr(runner.model, PLUGIN) or versions.is_before_1_0():
        return original(runner, action, *arguments, **options)
    answer = getattr(runner.model, PLUGIN).receiver.handle(json.loads(options["names"][0]))
    return {
        "checksums": {PLUGIN: json.dumps(answer), "rank": str(versions.this_rank())},
        "parallelism_info": runner._weight_checker._parallelism_info(role=options["role"]).model_dump(),
    }


class SGLangWeights(ServedWeights, nn.Module):
    """As a module of the model, SGLang 1.0 asks it at the end of an update whether that was whole."""

    def __init__(self, model: Any, config: RecipeConfig) -> None:
        nn.Module.__init__(self)
        super().__init__(model, config, versions.place_of, versions.this_rank())
        self.bitwise = bitwise_from_environment()
        model.begin_full_weight_load = self.begin_checkpoint
        model.validate_loaded_weights = self.require_whole_checkpoint

    def start_in(self, runner: Any) -> None:
        self._runner = runner
        self.start()
        if versions.is_before_1_0():
            return
        if self.bitwise:
            from megatron_nvfp4.serving.sglang.bitwise import install

            install(runner, self.served)
        problems = self.parameter_map.problems
        problems += filter(None, [runner.weight_updater.load_rejection("An update")])
        if problems:
            _logger.warning("This server will refuse the weight sync: %s.", problems[0])

    def discard_pending_weight_halves(self) -> list[str]:
        """Raising would end the server."""
        return self.end_update()

    def before_writing(self) -> None:
        super().before_writing()
        self._runner.weight_updater.begin_weight_update()

    def after_writing(self) -> None:
        for module in self._runner.model.modules():
            if hasattr(module, "refresh_gemma_weight"):
                module.refresh_gemma_weight()
        self._runner.weight_updater.end_weight_update(run_post_load=True)
