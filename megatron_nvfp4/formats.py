"""The block-scaled number formats, and the formats that one linear layer computes in."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from megatron_nvfp4.errors import InputError


def require_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; use {' or '.join(map(repr, choices))}.")


@dataclass(frozen=True, kw_only=True)
class NVFP4:
    """E2M1 elements, an E4M3 scale for each block of 16, and a float32 outer scale."""

    scaling: Literal["per_tensor", "per_token"] = "per_tensor"
    block: Literal["1x16", "16x16"] = "1x16"
    four_over_six: Literal["mae", "mse"] | None = None
    fast_error: bool = False
    e4m3_max: Literal[256, 448] = 448

    block_size: ClassVar[int] = 16
    codes_per_byte: ClassVar[int] = 2

    def __post_init__(self) -> None:
        require_choice("scaling", self.scaling, "per_tensor", "per_token")
        require_choice("block", self.block, "1x16", "16x16")
        require_choice("four_over_six", self.four_over_six, None, "mae", "mse")
        require_choice("fast_error", self.fast_error, False, True)
        require_choice("e4m3_max", self.e4m3_max, 256, 448)
        if self.block == "16x16" and self.scaling == "per_token":
            raise InputError(
                "A 16x16 block spans 16 rows, so it cannot have per-token scales; "
                "use scaling='per_tensor' or block='1x16'."
            )
        if self.four_over_six is None and (self.fast_error or self.e4m3_max != 448):
            raise InputError(
                "fast_error and e4m3_max=256 are Four Over Six settings; "
                "set four_over_six to 'mse' or 'mae', or leave them out."
            )

    @property
    def ceiling(self) -> int:
        """What the outer scale maps the largest magnitude to."""
        return 6 * self.e4m3_max


@dataclass(frozen=True)
class MXFP8:
    """E4M3 elements and a power-of-two scale for each block of 32."""

    block_size: ClassVar[int] = 32
    codes_per_byte: ClassVar[int] = 1


Format = NVFP4 | MXFP8


@dataclass(frozen=True, kw_only=True)
class LinearNumerics:
    """How one linear computes. No `activations` is weights-only; no `weights` either is plain BF16."""

    weights: Format | None = None
    activations: Format | None = None
    backward: Literal["dequantized", "high_precision"] = "dequantized"

    def __post_init__(self) -> None:
        require_choice("backward", self.backward, "dequantized", "high_precision")
        if self.activations is not None and type(self.activations) is not type(self.weights):
            raise InputError("Quantized activations need weights in the same format.")
        if isinstance(self.weights, NVFP4) and self.weights.scaling != "per_tensor":
            raise InputError("Weights have one outer scale a matrix; use scaling='per_tensor'.")
        if isinstance(self.activations, NVFP4) and self.activations.block != "1x16":
            raise InputError("Activations are quantized row by row; use block='1x16'.")
