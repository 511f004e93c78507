"""Loads tensors by name, from a checkpoint or through an engine's own routes, and says what was wrong.

Engines skip names that they do not know and convert types without a word.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.packing.digest import Digests
from megatron_nvfp4.packing.modelopt import plain_stacks
from megatron_nvfp4.packing.parcel import Item
from megatron_nvfp4.packing.windows import Window, as_bytes, type_name
from megatron_nvfp4.serving.holdings import Held, Holdings
from megatron_nvfp4.serving.served_model import ServedModel

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class CheckedLoad:
    def __init__(self, holdings: Holdings, served: ServedModel) -> None:
        self._holdings, self._served = holdings, served
        self._stacks = plain_stacks(served.shapes)
        self._arrived: dict[str, set[int]] = defaultdict(set)
        self._errors: list[str] = []
        self._expected: dict[Held, int] | None = {}

    def sift(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Writes the plugin's own parameters, and hands the other tensors on to the engine's loader."""
        for name, tensor in self._unstacked(weights):
            number = _EXPERT_NUMBER.search(name)
            expert = int(number[0]) if number else 0
            whole = self._holdings.wholes.get(_EXPERT_NUMBER.sub(EXPERT, name))
            if self._served.is_outside(name) or (whole is None and name == "lm_head.weight"):
                yield name, tensor
            elif whole is None or expert >= whole.stop[0]:
                self._errors.append(f"the served model has no tensor {name}")
            elif self._take(name, tensor, whole.along(0, expert, expert + 1)):
                yield name, tensor

    def finish(self) -> list[str]:
        """What was wrong since the last call. A load that never began lacks nothing."""
        problems = self._errors
        if self._arrived:
            problems += [
                f"{held.window.name.replace(EXPERT, str(expert))} is missing"
                for held in self._holdings.all
                for expert in range(held.window.start[0], held.window.stop[0])
                if expert not in self._arrived[held.window.name]
                and not held.window.name.endswith(".input_scale")  # nothing here reads it
            ]
        self._arrived, self._errors = defaultdict(set), []
        return problems

    def require_complete(self) -> None:
        if problems := self.finish():
            more = f", and {len(problems) - 1} more tensors are wrong" if problems[1:] else ""
            raise InputError(
                f"The checkpoint does not fit its config and recipe: {problems[0]}{more}. Write it again "
                "with `megatron-nvfp4 export`."
            )

    def rearranged(self) -> list[str]:
        """After the first load: the tensors that the engine's loader put elsewhere than updates would."""
        expected, self._expected = self._expected or {}, None
        found = self._holdings.digests(list(expected))
        return [
            held.window.name for held, digest in zip(expected, found, strict=True) if digest != expected[held]
        ]

    def _unstacked(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if (parts := self._stacks.get(name)) and tensor.ndim == 3:
                yield from zip(parts, tensor.flatten(0, 1).tensor_split(len(parts)), strict=True)
            else:
                yield name, tensor

    def _take(self, name: str, tensor: Tensor, window: Window) -> bool:
        """Whether the engine's loader needs it too."""
        helds, stored = self._holdings.by_name[window.name], getattr(torch, window.dtype)
        if tensor.dtype not in (stored, *(held.tensor.dtype for held in helds)):
            self._errors.append(f"{name} came as {type_name(tensor.dtype)}, and is served as {window.dtype}")
            return False
        data = as_bytes(tensor.to(stored).contiguous()[None])
        if data.shape != window.shape:
            self._errors.append(f"{name} came in the wrong shape, {tuple(tensor.shape)}")
            return False
        self._arrived[window.name].add(window.start[0])
        for held in helds:
            if held.ours:
                held.write(Item(window, data))
            elif self._expected is not None:
                digests = Digests(1, data.device)
                digests.add(0, data[held.window.within(window)], held.window.start)
                self._expected[held] = digests.read()[0]
        return not (helds and all(held.ours for held in helds))
