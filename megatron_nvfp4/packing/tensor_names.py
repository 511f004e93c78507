"""Reads a tensor's name in each spelling that checkpoints and frameworks use, and takes stacks apart."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from torch import Tensor

from megatron_nvfp4.models.family import StackedExperts
from megatron_nvfp4.models.shapes import EXPERT, Linear, ModelShapes

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class ExpertStack(NamedTuple):
    """One way to store a layer's fc1 or fc2, for all its experts, in one tensor."""

    name: str
    form: StackedExperts
    parts: list[Linear]

    @property
    def shape(self) -> tuple[int, int, int]:
        first = self.parts[0]
        rows = first.rows * len(self.parts)
        return (
            (first.copies, first.columns, rows)
            if self.form.transposed
            else (first.copies, rows, first.columns)
        )

    def part_of(self, expert: Tensor, part: int) -> Tensor:
        whole, parts = expert.t() if self.form.transposed else expert, len(self.parts)
        return whole[part::parts] if self.form.interleaved else whole.chunk(parts)[part]


def expert_stacks(shapes: ModelShapes) -> Iterator[list[list[ExpertStack]]]:
    """For each layer with experts: the stacks of each form that its family knows."""
    layers: dict[str, dict[str, list[Linear]]] = defaultdict(lambda: defaultdict(list))
    for linear in shapes.linears:
        if linear.routed and linear.layer is not None and not linear.mtp:
            layers[shapes.layer_names[linear.layer]][str(linear.module)[-3:]].append(linear)
    for layer, modules in layers.items():
        yield [
            [
                ExpertStack(f"{layer}.{getattr(form, module)}", form, parts)
                for module, parts in modules.items()
            ]
            for form in shapes.family.stacked_experts
        ]


class NamedTensor(NamedTuple):
    template: str
    """Its name in an export, with `{expert}` for the number of a routed expert."""
    expert: int
    tensor: Tensor

    @property
    def name(self) -> str:
        return self.template.replace(EXPERT, str(self.expert))


class TensorNames:
    def __init__(self, shapes: ModelShapes, templates: Iterable[str]) -> None:
        known, spellings_of = list(templates), shapes.family.spellings_of
        self._templates = {other: name for name in known for other in spellings_of(name)}
        self._templates |= {name: name for name in known}
        self._stacks: dict[str, list[ExpertStack]] = defaultdict(list)
        for stack in (stack for forms in expert_stacks(shapes) for form in forms for stack in form):
            for name in spellings_of(stack.name):
                self._stacks[name].append(stack)

    def read(self, name: str, tensor: Tensor) -> list[NamedTensor]:
        """Views of `tensor`. Empty for an unknown name, or for a stack whose shape does not tell its form."""
        if name in self._stacks:
            fitting = [stack for stack in self._stacks[name] if stack.shape == tensor.shape]
            if len({(stack.form.transposed, stack.form.interleaved) for stack in fitting}) != 1:
                return []
            return [
                NamedTensor(f"{linear.name}.weight", expert, fitting[0].part_of(matrix, part))
                for expert, matrix in enumerate(tensor)
                for part, linear in enumerate(fitting[0].parts)
            ]
        template, expert = _without_expert(name)
        return [NamedTensor(self._templates[template], expert, tensor)] if template in self._templates else []


@cache
def _without_expert(name: str) -> tuple[str, int]:
    number = _EXPERT_NUMBER.search(name)
    return (_EXPERT_NUMBER.sub(EXPERT, name), int(number[0])) if number else (name, 0)
