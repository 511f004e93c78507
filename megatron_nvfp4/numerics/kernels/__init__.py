"""Fast paths. `cpu` and `gpu` each implement `numerics.operators` with the bytes of `numerics.reference`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.formats import Format

# A softmax over the vocabulary adds its terms as multiples of 2^-40, so that their order cannot matter.
FIXED_POINT_ONE = 2.0**40
# Both define the bytes of a cached key: see `bitwise.operators.pack_rows`.
STEERING_MOVES, STEERING_CAUTION = 8, 4
# The delta rule adds this to the squared length of a query or a key, before it divides by the length.
UNIT_EPSILON = 1e-6


class Operand(NamedTuple):
    """Of a product: a stack of packed weights, or rows that may be `quantize_rows`' products."""

    values: Tensor
    scales: Tensor | None = None
    amax: Tensor | None = None
    format: Format | None = None


def empty_packed(like: Tensor, shape: Sequence[int], fmt: Format) -> tuple[Tensor, Tensor]:
    """Room for the codes and scales of a tensor of this shape, on `like`'s device."""
    *leading, width = shape
    codes = like.new_empty(*leading, width // fmt.codes_per_byte, dtype=torch.uint8)
    return codes, like.new_empty(*leading, width // fmt.block_size, dtype=torch.uint8)
