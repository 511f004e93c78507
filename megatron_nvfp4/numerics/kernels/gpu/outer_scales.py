"""The outer scales on a float32 accumulator, in the order of `reference.apply_outer_scales`."""

import triton
import triton.language as tl

from megatron_nvfp4.formats import NVFP4, Format


def scale_settings(x_format: Format | None, fmt: Format | None) -> tuple[float, bool]:
    """The `UNIT` and `PER_TOKEN` of `apply_outer_scales`."""
    if not isinstance(fmt, NVFP4):
        return 1.0, False
    if not isinstance(x_format, NVFP4):
        return 1 / fmt.ceiling, False
    return 1 / (x_format.ceiling * fmt.ceiling), x_format.scaling == "per_token"


@triton.jit
def apply_outer_scales(
    total: tl.tensor, amax: tl.tensor, UNIT: tl.constexpr, PER_TOKEN: tl.constexpr
) -> tl.tensor:
    """`amax` is the weight's, times the row's if the activations are quantized."""
    return (total * UNIT) * amax if PER_TOKEN else total * (amax * UNIT)
