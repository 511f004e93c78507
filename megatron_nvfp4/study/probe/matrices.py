"""One module's weights, their packed forms, and what packing did to them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics import NVFP4, QuantizedTensor, minifloat
from megatron_nvfp4.numerics.quantizer import quantize_experts


@dataclass(frozen=True)
class Rounding:
    """Sums over weights. Only blocks under Four Over Six are counted."""

    squared_error: float = 0.0
    squared_weights: float = 0.0
    blocks: int = 0
    blocks_choosing_four: int = 0

    def __add__(self, other: "Rounding") -> "Rounding":
        return Rounding(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def relative_error(self) -> float:
        return (self.squared_error / self.squared_weights) ** 0.5 if self.squared_weights else 0.0

    @property
    def share_of_four(self) -> float | None:
        return self.blocks_choosing_four / self.blocks if self.blocks else None


class Matrices:
    """A matrix for each expert, or a single one. Gate and up are one matrix, as are q, k and v."""

    def __init__(self, module: str, weights: list[Tensor]) -> None:
        self.module, self.weights = module, weights
        self._packed: dict[Format, QuantizedTensor] = {}
        self._rounding: dict[Format, Rounding] = {}

    def packed(self, fmt: Format) -> QuantizedTensor:
        if fmt not in self._packed:
            self._packed[fmt] = quantize_experts(self.weights, fmt)
        return self._packed[fmt]

    def rounding(self, fmt: Format) -> Rounding:
        if fmt not in self._rounding:
            stack, total = self.packed(fmt), Rounding()
            for index, weight in enumerate(self.weights):
                amax = None if stack.amax is None else stack.amax[index : index + 1]
                total += _rounding(
                    weight, QuantizedTensor(stack.codes[index], stack.scales[index], amax, fmt)
                )
            self._rounding[fmt] = total
        return self._rounding[fmt]


def _rounding(weight: Tensor, packed: QuantizedTensor) -> Rounding:
    exact, fmt = weight.float(), packed.format
    error = packed.dequantize(torch.float32).sub_(exact)
    sums = float(error.square_().sum()), float(exact.square().sum())
    if not (isinstance(fmt, NVFP4) and fmt.four_over_six and packed.amax):
        return Rounding(*sums)
    peak = exact.abs().unflatten(1, (-1, fmt.block_size)).amax(-1)
    if fmt.block == "16x16":
        peak = peak.unflatten(0, (-1, 16)).amax(1).repeat_interleave(16, dim=0)
    # A block chose 4 exactly if its scale is not the one for 6, rounded here as the quantizer rounds it.
    target = peak / peak.new_full((), 6) * (peak.new_full((), fmt.ceiling) / packed.amax)
    return Rounding(*sums, peak.numel(), int((packed.scales != minifloat.encode_e4m3(target)).sum()))
