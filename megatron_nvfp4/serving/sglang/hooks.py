"""The plugin's hooks into SGLang. Each passes straight through for a model that is not the plugin's."""

import json
import logging
from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from megatron_nvfp4.serving.checked_load import CheckedLoad
from megatron_nvfp4.serving.holdings import Holdings
from megatron_nvfp4.serving.receiver import Receiver
from megatron_nvfp4.serving.served_model import ServedModel
from megatron_nvfp4.serving.sglang.layout import place_of, require_servable_layout
from megatron_nvfp4.serving.sglang.methods import RecipeConfig
from megatron_nvfp4.targets.bitwise import bitwise_from_environment
from megatron_nvfp4.targets.engine import PLUGIN

_UNPROVED = "The weights are in the middle of an update. Keep the server paused until one succeeds."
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
    if not isinstance(quant_config, RecipeConfig) or model_config.is_draft_model:
        return original(model_config, load_config, quant_config)
    require_servable_layout()
    quant_config.served = ServedModel.read(model_config.model_path, get_parallel().attn_tp_size)
    model = original(model_config, load_config, quant_config)
    model.add_module(PLUGIN, Attachment(model, quant_config.served))
    return model


def after_first_load(original: Callable[..., Any], runner: Any, *arguments: Any, **options: Any) -> Any:
    result = original(runner, *arguments, **options)
    if attachment := getattr(runner.model, PLUGIN, None):
        attachment.start(runner)
    return result


def check_weights(
    original: Callable[..., Any], runner: Any, action: str, *arguments: Any, **options: Any
) -> Any:
    """A new action of /weights_checker, the admin route that reaches every rank and brings back answers."""
    if action != PLUGIN or not hasattr(runner.model, PLUGIN):
        return original(runner, action, *arguments, **options)
    answer = getattr(runner.model, PLUGIN).receiver.handle(json.loads(options["names"][0]))
    return {
        "checksums": {PLUGIN: json.dumps(answer)},
        "parallelism_info": runner._weight_checker._parallelism_info(role=options["role"]).model_dump(),
    }


class Attachment(nn.Module):
    """The plugin's state. As a module of the model, SGLang asks it whether an update was complete."""

    def __init__(self, model: Any, served: ServedModel) -> None:
        super().__init__()
        self.rank, self.bitwise, self._served = get_parallel().tp_rank, bitwise_from_environment(), served
        self._holdings = Holdings(model, served, place_of)
        self._load = CheckedLoad(self._holdings, served)
        self.receiver = Receiver(self._holdings, served, self)
        stock_load = model.load_weights

        def load_weights(weights: Iterable[tuple[str, Tensor]], *arguments: Any, **options: Any) -> Any:
            self.receiver.forget()
            return stock_load(self._load.sift(weights), *arguments, **options)

        model.load_weights = load_weights
        model.begin_full_weight_load = self._load.finish
        model.validate_loaded_weights = self._load.require_complete

    def start(self, runner: Any) -> None:
        self._runner = runner
        if self.bitwise:
            from megatron_nvfp4.serving.sglang.bitwise import install

            install(runner, self._served)
        problems = self._holdings.problems
        problems += [f"SGLang's loader rearranges {name}" for name in self._load.rearranged()]
        problems += filter(None, [runner.weight_updater.load_rejection("An update")])
        if problems:
            _logger.warning("This server will refuse the weight sync: %s.", problems[0])

    def discard_pending_weight_halves(self) -> list[str]:
        """What an update through SGLang's own routes left wrong. Raising would end the server."""
        return self._load.finish()

    def before_writing(self) -> None:
        self._runner.model._weights_invalid_error = _UNPROVED
        if self._holdings.device.type == "cuda":
            torch.cuda.synchronize()  # a last forward pass may still be running on another stream
        self._runner.weight_updater.begin_weight_update()

    def after_writing(self) -> None:
        for module in self._runner.model.modules():
            if hasattr(module, "refresh_gemma_weight"):
                module.refresh_gemma_weight()
        self._runner.weight_updater.end_weight_update(run_post_load=True)
        self._runner.model._weights_invalid_error = _UNPROVED

    def release(self) -> None:
        self._runner.model._weights_invalid_error = None
