"""The tensors that stand for a model in the ModelOpt layout. Export and sync both follow this."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.formats import Format
from megatron_nvfp4.models.planning import quantized_linears
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes
from megatron_nvfp4.recipe import Precision, PrecisionPlan

# Neutral: there is no calibration, and per-token scales are found at run time.
INPUT_SCALE = 1.0


class Stored(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def stored_fields(shape: tuple[int, ...], fmt: Format | None, float32: bool = False) -> dict[str, Stored]:
    """What holds a weight of this shape, by the word that takes the place of `weight` in its name."""
    if fmt is None:
        return {"weight": Stored(torch.float32 if float32 else torch.bfloat16, shape)}
    return {field: Stored(getattr(torch, name), size) for field, (name, size) in fmt.fields(*shape).items()}


def field_name(name: str, field: str) -> str:
    return name if field == "weight" else name.removesuffix("weight") + field


def outer_scale(amax: Tensor, ceiling: Tensor | int) -> Tensor:
    """`weight_scale_2`. It is 1 for a matrix of zeros, since engines take its reciprocal."""
    # On a GPU, dividing by a plain number multiplies by its rounded reciprocal.
    divisor = ceiling if isinstance(ceiling, Tensor) else torch.full_like(amax, ceiling, dtype=torch.float32)
    return torch.where(amax == 0, 1.0, amax / divisor)


def amax_of(outer: Tensor, ceiling: int) -> Tensor:
    """The amax that gave this `weight_scale_2`."""
    product = outer * ceiling
    rounded = product.bfloat16().float()  # an amax is one of the BF16 weights
    return torch.where(outer_scale(rounded, ceiling) == outer, rounded, product)


def model_tensors(shapes: ModelShapes) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Every tensor of the language model before packing. Names of routed experts hold `{expert}`."""
    for linear in shapes.linears:
        if not linear.mtp:
            yield f"{linear.name}.weight", (linear.rows, linear.columns)
            if linear.bias:
                yield f"{linear.name}.bias", (linear.rows,)
    yield from ((tensor.name, tensor.shape) for tensor in shapes.tensors if not tensor.mtp)


@dataclass(frozen=True, eq=False)
class ScaleGroup:
    """Weights that engines join along their rows, and that therefore share an outer scale."""

    format: Format | None
    shapes: dict[str, tuple[int, int]]
    """By name, in the order in which they are joined."""


def scale_groups(plan: PrecisionPlan, shapes: ModelShapes) -> list[ScaleGroup]:
    """Of all that the plan quantizes."""
    groups: dict[tuple[str, str | None, Precision], ScaleGroup] = {}
    for linear, precision in quantized_linears(plan, shapes):
        if not linear.mtp and (fmt := precision.numerics.weights):
            group = groups.setdefault((linear.engine_name, linear.module, precision), ScaleGroup(fmt, {}))
            group.shapes[f"{linear.name}.weight"] = linear.rows, linear.columns
    return list(groups.values())


def plain_stacks(shapes: ModelShapes) -> dict[str, list[str]]:
    """The family's stacks in an unpacked checkpoint, each with the tensors that it joins along their rows."""
    stacks: dict[str, list[str]] = defaultdict(list)
    for linear in shapes.linears:
        for module, name in shapes.family.plain_stacks.items():
            if linear.module == f"routed_experts.{module}" and linear.layer is not None and not linear.mtp:
                parts = stacks[f"{shapes.layer_names[linear.layer]}.{name}"]
                parts.append(f"{linear.name}.weight")
    return {
        name: [part.replace(EXPERT, str(expert)) for expert in range(shapes.experts) for part in parts]
        for name, parts in stacks.items()
    }
