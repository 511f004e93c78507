"""Any checkpoint's weights, one at a time, as an export under a plan holds them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from megatron_nvfp4.checkpoints.source import Source
from megatron_nvfp4.checkpoints.tensor_files import TensorFiles
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import Format
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes
from megatron_nvfp4.models.weight_names import Weight, WeightId, WeightNames
from megatron_nvfp4.numerics import QuantizedTensor
from megatron_nvfp4.packing.modelopt import amax_of, field_name, stored_fields
from megatron_nvfp4.packing.pack import pack
from megatron_nvfp4.recipe import PrecisionPlan


@dataclass(frozen=True)
class PackedWeight:
    weight: Weight
    expert: int | None
    format: Format | None
    fields: dict[str, Tensor]
    """Each with the rows of all the weight's parts."""

    @property
    def id(self) -> WeightId:
        experts = None if self.expert is None else range(self.expert, self.expert + 1)
        return replace(self.weight.id, experts=experts)

    def stack(self) -> Tensor | QuantizedTensor:
        """Of this one matrix."""
        if self.format is None:
            return self.fields["weight"][None]
        codes, scales = (self.fields[field][None].view(torch.uint8) for field in ("weight", "weight_scale"))
        amax = (
            amax_of(self.fields["weight_scale_2"][None], self.format.ceiling)
            if self.format.has_outer_scale
            else None
        )
        return QuantizedTensor(codes, scales, amax, self.format)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """By their names in a checkpoint, where those of routed experts hold `{expert}`."""
        rows = [shape[0] for shape in self.weight.parts.values()]
        for field, whole in self.fields.items():
            pieces = whole.split(rows) if whole.ndim else [whole] * len(rows)
            for name, piece in zip(self.weight.parts, pieces, strict=True):
                yield field_name(name, field), piece


class Export:
    """A folder that `export` has written under a recipe that quantizes."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, TensorFiles(folder)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._files.tensors or self._files.tensors[name].shape != shape:
            raise InputError(f"{self._folder} has no tensor {name} of shape {shape}. Export it again.")
        return self._files.read(name)


def packed_weights(
    source: Source | Export, plan: PrecisionPlan, shapes: ModelShapes, device: torch.device
) -> Iterator[PackedWeight]:
    for weight in WeightNames(shapes):
        fmt = weight_format(plan, weight)
        for expert in range(shapes.experts) if weight.routed else [None]:
            parts = {name.replace(EXPERT, str(expert)): shape for name, shape in weight.parts.items()}
            stored = stored_fields(weight.shape, fmt, weight.float32)
            if isinstance(source, Export):
                fields = {field: _joined(source, parts, field, fmt).to(device) for field in stored}
            else:
                whole = torch.cat([source.read(name) for name in parts]).to(device)
                fields = (
                    {"weight": whole} if fmt is None else {k: v[0] for k, v in pack([whole], fmt).items()}
                )
            if fmt is None:
                fields["weight"] = fields["weight"].to(stored["weight"].dtype)
            yield PackedWeight(weight, expert, fmt, fields)


def weight_format(plan: PrecisionPlan, weight: Weight) -> Format | None:
    if weight.module is None or weight.id.layer is None:
        return None
    return plan.precision(weight.id.layer, weight.module).numerics.weights


def _joined(export: Export, parts: dict[str, tuple[int, ...]], field: str, fmt: Format | None) -> Tensor:
    """The parts share their outer scale."""
    pieces = [
        export.read(field_name(name, field), stored_fields(shape, fmt)[field].shape)
        for name, shape in parts.items()
    ]
    return torch.cat(pieces) if pieces[0].ndim else pieces[0]
