"""One engine rank's weights: every way in which they change, and whether they may be served."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.serving.checked_load import CheckedLoad
from megatron_nvfp4.serving.digest_check import DigestCheck
from megatron_nvfp4.serving.parameter_map import ParameterMap, Place
from megatron_nvfp4.serving.quantization import ConfigParts
from megatron_nvfp4.transfer.digest_table import TABLE_NAME
from megatron_nvfp4.transfer.receiver import Receiver

_UNPROVED = "The weights are in the middle of an update. Keep the server paused until one succeeds."
_DISCARDED = "The engine discarded its weights when it went to sleep. Send all of them before sampling."
_logger = logging.getLogger(__name__)


class ServedWeights:
    """Takes over `model.load_weights`, which each of an engine's own routes calls.

    Most routes do not say where an update ends, so it ends at the next forward pass at the latest.
    """

    def __init__(self, model: Any, config: ConfigParts, place: Place, rank: int) -> None:
        assert config.served is not None
        self.served, self.rank, self._packed = config.served, rank, config.packed
        self.parameter_map = ParameterMap(model, self.served, place)
        if misfits := self.parameter_map.misfits:
            # An engine's loader would cut a larger tensor to size, and skip one that it has no place for.
            raise InputError(
                f"The engine built another model than the checkpoint's: {misfits[0]}. Its code for this "
                "family ignores a setting of config.json, such as head_dim or attention_bias, or a flag "
                "overrides one, or it pads the parameter to split it. Use another engine, leave that flag "
                "out, or give the engine fewer GPUs."
            )
        self.receiver = Receiver(self.parameter_map, self.served.forward_numerics, self)
        self._checked = CheckedLoad(self.parameter_map, self.served)
        self._digests = DigestCheck(self.parameter_map, self.served)
        self._started = self._updating = False
        self._refusal: str | None = None
        self._stock_load, model.load_weights = model.load_weights, self.load

    def load(self, weights: Iterable[tuple[str, Tensor]], *arguments: Any, **options: Any) -> Any:
        self.receiver.forget()
        self._updating = True
        with torch.no_grad(), self._checked.noting_failure():
            others = self._checked.sift(self._without_digests(weights), isinstance(weights, list))
            # Most buckets hold only experts, and an engine's loader walks the whole model at each call.
            first = next(others, None)
            loaded = self._stock_load(chain([first], others), *arguments, **options) if first else set()
            for module in self._packed if self._checked.is_whole else ():
                module.refresh()
        return loaded

    def start(self) -> None:
        """After the engine's first load, which may have been none: a framework sends the weights later."""
        if self._started:
            return
        self.require_whole_checkpoint()
        self._digests.clear()
        self._started = True
        rearranged = self._checked.rearranged()
        self.parameter_map.problems += [f"the engine's loader rearranges {name}" for name in rearranged]

    def end_update(self) -> list[str]:
        """What was wrong with it. Then nothing is served until another update is right."""
        if not self._updating:
            return []
        is_whole, problems = self._checked.is_whole, self._checked.finish()
        if is_whole and self._started and not problems:
            problems = self._digests.problems()
        if problems:
            self._refusal = f"The weights cannot be served after the last update: {_summary(problems)}."
            _logger.error(self._refusal)
        elif is_whole:
            self._refusal = None
        self._updating = False
        self._digests.clear()
        return problems

    def begin_checkpoint(self) -> None:
        """For when the engine reads the next update from disk."""
        self.end_update()
        self._digests.expect_checkpoint()

    def require_whole_checkpoint(self) -> None:
        if problems := self.end_update():
            raise InputError(
                f"The checkpoint does not fit its config and recipe: {_summary(problems)}. Serve a whole "
                "checkpoint in BF16 or block FP8, or write one with `megatron-nvfp4 export`."
            )

    def require_servable(self) -> None:
        self.end_update()
        if self._refusal:
            raise RunError(self._refusal)

    def discard(self) -> None:
        """For when the engine frees their memory without keeping a copy."""
        self.end_update()
        self.receiver.forget()
        self._refusal = _DISCARDED

    def before_writing(self) -> None:
        self.end_update()
        self._refusal = _UNPROVED
        if self.parameter_map.device.type == "cuda":
            torch.cuda.synchronize()  # a last forward pass may still be running on another stream

    def after_writing(self) -> None:
        raise NotImplementedError

    def release(self) -> None:
        self._refusal = None

    def _without_digests(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if name == TABLE_NAME:
                self._digests.add(tensor)
            else:
                yield name, tensor


def _summary(problems: list[str]) -> str:
    return problems[0] + (f", and {len(problems) - 1} more tensors are wrong" if problems[1:] else "")
