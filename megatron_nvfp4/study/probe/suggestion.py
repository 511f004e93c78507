"""Moves a recipe's BF16 bytes to the blocks whose quantization costs the most KL. Imports no torch."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import yaml

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import BF16, Precision, PrecisionPlan
from megatron_nvfp4.recipe.layer_selection import LayerSelection, format_layers
from megatron_nvfp4.recipe.layout import MODULE_GROUPS
from megatron_nvfp4.recipe.loading import recipe_files, shipped_recipes
from megatron_nvfp4.recipe.schema import RECIPE_VERSION
from megatron_nvfp4.study.probe.request import Request
from megatron_nvfp4.study.probe.variants import Form, form_of

_UNITS = {"b": 1} | {
    f"{prefix}{binary}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for binary, base in (("", 1000), ("i", 1024))
}
_SIZE = re.compile(rf"([0-9]{{1,15}}(?:\.[0-9]{{1,9}})?) ?({'|'.join(_UNITS)})")


@dataclass(frozen=True)
class _Block:
    """What is quantized or spared as one: a layer's routed experts, say, or its attention."""

    layer: int
    group: str
    precisions: tuple[tuple[str, Precision], ...]
    """As the recipe has them here, or else as it has them in most other layers."""
    bf16_bytes: int
    spared_bytes: int

    @property
    def change(self) -> tuple[int, Form]:
        return self.layer, form_of(self.precisions)


class Suggestion:
    """Making one checks the input; `choose` needs the KL of each of its `candidates`."""

    def __init__(self, request: Request, budget: str | None, path: Path) -> None:
        names = [name for name, plan in request.plans.items() if plan.precisions() != {BF16}]
        if len(names) != 1:
            raise InputError(
                f"--suggest starts from one recipe that quantizes, and there are {len(names)}. "
                "Give exactly one, such as --recipe nvfp4-rl."
            )
        self._request, self._name, self._path = request, names[0], path
        if (
            path.exists()
            and self._parent()
            and any(map(path.samefile, recipe_files(request.written[self._name])))
        ):
            raise InputError(f"The suggestion would extend {path}, so it cannot replace it. Name a new file.")
        self._plan = request.plans[self._name]
        self._blocks = _blocks(self._plan, request.shapes)
        own = sum(block.spared_bytes for block in self._blocks)
        self._budget = own if budget is None else self._parse(budget)
        sizes = [block.bf16_bytes for block in self._blocks]
        if not min(sizes) <= self._budget < sum(sizes):
            source = f"the BF16 layers of {self._name}" if budget is None else f"'{budget}'"
            raise InputError(
                f"The budget, {source}, is {self._budget:,} bytes, which leaves nothing to choose. Give a "
                f"--budget of at least {min(sizes):,} bytes and less than {sum(sizes):,}, such as 15%."
            )

    @property
    def candidates(self) -> list[tuple[int, Form]]:
        return [block.change for block in self._blocks]

    def choose(self, kl: Mapping[tuple[int, Form], float]) -> tuple[str, dict[str, Any]]:
        """The recipe file's text, and a record for the report."""
        spared, left = [], self._budget
        for block in sorted(self._blocks, key=lambda block: -kl[block.change] / block.bf16_bytes):
            if block.bf16_bytes <= left:
                spared.append(block)
                left -= block.bf16_bytes
        record = {
            "path": str(self._path),
            "extends": self._name,
            "budget_bytes": self._budget,
            "spent_bytes": self._budget - left,
            "blocks": [
                {"layer": b.layer, "modules": b.group, "kl": kl[b.change], "bf16": b in spared}
                for b in self._blocks
            ],
        }
        return self._text(spared), record

    def _parse(self, budget: str) -> int:
        written = " ".join(budget.lower().split())
        if size := _SIZE.fullmatch(written):
            return int(Fraction(size[1]) * _UNITS[size[2]])
        try:
            (term,) = LayerSelection.parse(f"last {written}").terms
        except ValueError:
            raise InputError(
                f"--budget is '{budget}'. Give a number of layers (4), a share (15%) or a size (2GiB)."
            ) from None
        layers = LayerSelection((term,)).decoder_layers(len(self._plan.layout.layers))
        return sum(block.bf16_bytes for block in self._blocks if block.layer in layers)

    def _text(self, spared: list[_Block]) -> str:
        layers: dict[tuple[str, str], list[int]] = {}
        for block in sorted(self._blocks, key=lambda block: block in spared):
            wanted = {
                module: BF16 if block in spared else precision for module, precision in block.precisions
            }
            changed = {
                m: p
                for m, p in wanted.items()
                if block in spared or p != self._plan.precision(block.layer, m)
            }
            for key in _folded(block.group, changed):
                layers.setdefault(key, []).append(block.layer)
        rules = [
            {"layers": format_layers(numbers), "modules": modules, "precision": precision}
            for (modules, precision), numbers in layers.items()
        ]
        description = f"{self._name}, with BF16 where it matters most in {self._request.model}."
        content: dict[str, Any] = {"version": RECIPE_VERSION, "description": description}
        if parent := self._parent():
            content |= {"extends": parent, "rules": rules}
        else:
            whole = yaml.safe_load(self._plan.recipe.to_yaml())
            content |= {"precisions": whole["precisions"], "rules": whole["rules"] + rules}
        return yaml.safe_dump(
            content, sort_keys=False, default_flow_style=None, allow_unicode=True, width=1000
        )

    def _parent(self) -> str | None:
        """None for a recipe that came through a pipe, and so cannot be read again."""
        written = self._request.written[self._name]
        if written.strip().lower() in shipped_recipes():
            return written.strip().lower()
        file = Path(written).expanduser()
        if not file.is_file():
            return None
        # The dot keeps a file from being taken for the shipped recipe of its name.
        relative = os.path.relpath(file.parent.resolve() / file.name, self._path.parent.resolve())
        return relative if relative.startswith("../") else f"./{relative}"


def _blocks(plan: PrecisionPlan, shapes: ModelShapes) -> list[_Block]:
    used = Counter((site.module, p) for site, p in plan.items() if p.quantized and not site.mtp)
    usual = {module: precision for (module, precision), _ in reversed(used.most_common())}
    sizes: Counter[tuple[int | None, str | None]] = Counter()
    for linear in shapes.linears:
        sizes[linear.layer, linear.module] += 0 if linear.mtp else 2 * linear.weights
    blocks = []
    for layer, present in enumerate(plan.layout.layers):
        for group, leaves in MODULE_GROUPS.items():
            if own := {
                leaf: plan.precision(layer, leaf) for leaf in leaves if leaf in present and leaf in usual
            }:
                blocks.append(
                    _Block(
                        layer,
                        group,
                        tuple((leaf, p if p.quantized else usual[leaf]) for leaf, p in own.items()),
                        bf16_bytes=sum(sizes[layer, leaf] for leaf in own),
                        spared_bytes=sum(sizes[layer, leaf] for leaf, p in own.items() if not p.quantized),
                    )
                )
    return blocks


def _folded(group: str, precisions: dict[str, Precision]) -> Iterable[tuple[str, str]]:
    """Modules and precision names, with the group standing for its leaves where they agree."""
    names = {precision.name for precision in precisions.values()}
    if len(names) == 1 and precisions.keys() == set(MODULE_GROUPS[group]):
        return [(group, names.pop())]
    return [(module, precision.name) for module, precision in precisions.items()]
