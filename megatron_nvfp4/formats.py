"""The block-scaled number formats, and those of one linear layer and of one layer's KV cache."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar, Literal, NamedTuple

from megatron_nvfp4.errors import InputError


def require_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; use {' or '.join(map(repr, choices))}.")


class _BlockScaled:
    """What every format answers about its sizes."""

    block_size: ClassVar[int]
    codes_per_byte: ClassVar[int]
    code_type: ClassVar[str]
    scale_type: ClassVar[str]
    has_outer_scale: ClassVar[bool]

    @property
    def ceiling(self) -> int:
        """What the outer scale maps the largest magnitude to."""
        return 1

    @property
    def block_rows(self) -> int:
        return 1

    @property
    def scales_whole_tensor(self) -> bool:
        """Whether one outer scale serves all rows, so that a token depends on its batch."""
        return False

    def fields(self, rows: int, columns: int) -> dict[str, tuple[str, tuple[int, ...]]]:
        """What a checkpoint stores for one matrix: each field's type, as torch names it, and its shape."""
        scalars = ("weight_scale_2", "input_scale") if self.has_outer_scale else ()
        return {
            "weight": (self.code_type, (rows, columns // self.codes_per_byte)),
            "weight_scale": (self.scale_type, (rows, columns // self.block_size)),
            **dict.fromkeys(scalars, ("float32", ())),
        }

    def nbytes(self, rows: int, columns: int) -> int:
        return sum(math.prod(shape) if shape else 4 for _, shape in self.fields(rows, columns).values())


@dataclass(frozen=True, kw_only=True)
class NVFP4(_BlockScaled):
    """E2M1 elements, an E4M3 scale for each block of 16, and a float32 outer scale."""

    scaling: Literal["per_tensor", "per_token"] = "per_tensor"
    block: Literal["1x16", "16x16"] = "1x16"
    four_over_six: Literal["mae", "mse"] | None = None
    fast_error: bool = False
    e4m3_max: Literal[256, 448] = 448

    block_size, codes_per_byte, has_outer_scale = 16, 2, True
    code_type, scale_type = "uint8", "float8_e4m3fn"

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
        return 6 * self.e4m3_max

    @property
    def block_rows(self) -> int:
        return 16 if self.block == "16x16" else 1

    @property
    def scales_whole_tensor(self) -> bool:
        return self.scaling == "per_tensor"


@dataclass(frozen=True)
class MXFP8(_BlockScaled):
    """E4M3 elements and a power-of-two scale for each block of 32."""

    block_size, codes_per_byte, has_outer_scale = 32, 1, False
    code_type, scale_type = "float8_e4m3fn", "uint8"


Format = NVFP4 | MXFP8
FORMATS: dict[str, type[Format]] = {"nvfp4": NVFP4, "mxfp8": MXFP8}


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


class CacheFields(NamedTuple):
    """Where a key, or a value, lies in a row of the cache. A field that its format lacks is empty."""

    codes: slice
    amax: slice
    scales: slice


@dataclass(frozen=True)
class CacheFormat:
    """How one layer stores a token: a row of bytes for each head, with its key and its value. None is BF16.

    A row has the codes of both, then their float32 amaxes, then their block scales, and is filled up to a
    multiple of 16 bytes. So a kernel finds all that it needs of a token in one run of aligned memory.
    """

    keys: Format | None
    values: Format | None

    @staticmethod
    def padded(width: int) -> int:
        """The columns stored for a head: a power of two, which the keys' rotation needs, in whole blocks."""
        return max(MXFP8.block_size, 1 << (width - 1).bit_length())

    def fields(self, width: int) -> tuple[CacheFields, CacheFields]:
        """Of the key, and of the value."""
        columns, both = self.padded(width), (self.keys, self.values)
        sizes = [columns // fmt.codes_per_byte if fmt else 2 * columns for fmt in both]
        sizes += [4 if fmt and fmt.has_outer_scale else 0 for fmt in both]
        sizes += [columns // fmt.block_size if fmt else 0 for fmt in both]
        places = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        return CacheFields(*places[0::2]), CacheFields(*places[1::2])

    def row_bytes(self, width: int) -> int:
        return -(-self.fields(width)[1].scales.stop // 16) * 16

    def __str__(self) -> str:
        return f"keys in {self.keys or 'BF16'} and values in {self.values or 'BF16'}"
