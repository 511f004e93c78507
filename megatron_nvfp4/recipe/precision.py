"""How one linear layer computes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from megatron_nvfp4.formats import MXFP8, NVFP4, Format, LinearNumerics


@dataclass(frozen=True)
class FourOverSix:
    """Each block maps its maximum to 4 or to 6, whichever has the smaller `error`."""

    error: Literal["mae", "mse"] = "mse"
    e4m3_max: Literal[256, 448] = 256
    fast_error: bool = False

    def __str__(self) -> str:
        return f"{self.error.upper()}, bound {self.e4m3_max}, {'fast' if self.fast_error else 'exact'} error"


@dataclass(frozen=True, kw_only=True)
class Precision:
    name: str
    format: Literal["bf16", "nvfp4", "mxfp8"]
    activations: Literal["per_token", "per_tensor", "bf16"] = "per_token"
    """`bf16` quantizes weights only. MXFP8 has no outer scale, so its quantized value is `per_token`."""
    weight_block: Literal["1x16", "16x16"] = "1x16"
    """Applies to NVFP4 alone."""
    weight_four_over_six: FourOverSix | None = None
    activation_four_over_six: FourOverSix | None = None
    backward: Literal["dequantized", "high_precision"] = "dequantized"

    @property
    def quantized(self) -> bool:
        return self.format != "bf16"

    @property
    def block_size(self) -> int:
        """How many consecutive values share a scale."""
        return fmt.block_size if (fmt := self.numerics.weights) else 1

    @cached_property
    def numerics(self) -> LinearNumerics:
        """The formats of its weights and activations."""
        if not self.quantized:
            return LinearNumerics()
        weights_only = self.activations == "bf16"
        if self.format == "mxfp8":
            activations = None if weights_only else MXFP8()
            return LinearNumerics(weights=MXFP8(), activations=activations, backward=self.backward)
        return LinearNumerics(
            weights=_nvfp4("per_tensor", self.weight_block, self.weight_four_over_six),
            activations=None
            if weights_only
            else _nvfp4(self.activations, "1x16", self.activation_four_over_six),
            backward=self.backward,
        )

    @property
    def cache_format(self) -> Format | None:
        """For keys or values. Each token and head has its own scales, whatever `activations` says."""
        if self.format != "nvfp4":
            return self.numerics.weights
        search = self.weight_four_over_six if self.activations == "bf16" else self.activation_four_over_six
        return _nvfp4("per_token", "1x16", search)

    def summary(self) -> str:
        if not self.quantized:
            return "BF16"
        parts = [self.format.upper()]
        if self.activations == "bf16":
            parts.append("weights only")
        elif self.format == "nvfp4":
            parts.append(f"{self.activations.replace('_', '-')} activations")
        if self.format == "nvfp4":
            parts.append(f"{self.weight_block} weight blocks")
        weights, activations = self.weight_four_over_six, self.activation_four_over_six
        if weights and weights == activations:
            parts.append(f"4/6 on weights and activations ({weights})")
        else:
            sides = {"weights": weights, "activations": activations}
            parts += [f"4/6 on {side} ({setting})" for side, setting in sides.items() if setting]
        return "; ".join([*parts, f"{self.backward.replace('_', '-')} backward"])


BF16 = Precision(name="bf16", format="bf16", activations="bf16", backward="high_precision")


def _nvfp4(scaling: str, block: str, choice: FourOverSix | None) -> NVFP4:
    settings: dict = {"scaling": scaling, "block": block}
    if choice is not None:
        settings |= {
            "four_over_six": choice.error,
            "fast_error": choice.fast_error,
            "e4m3_max": choice.e4m3_max,
        }
    return NVFP4(**settings)
