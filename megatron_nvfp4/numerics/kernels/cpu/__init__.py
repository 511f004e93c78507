"""The operators on a CPU: compiled loops for the formats, PyTorch's float32 products for the rest."""

from megatron_nvfp4.numerics.kernels.cpu.convert import (
    matrix_amax,
    quantize_matrices,
    quantize_rows,
    row_amax,
    widen,
)
from megatron_nvfp4.numerics.kernels.cpu.products import (
    packed_input_gradient,
    packed_product,
    product,
    weight_gradient,
)
from megatron_nvfp4.numerics.kernels.cpu.routing import add_rows, sort_by_expert
from megatron_nvfp4.numerics.reference import swiglu, swiglu_gradient

__all__ = [
    "add_rows",
    "matrix_amax",
    "packed_input_gradient",
    "packed_product",
    "product",
    "quantize_matrices",
    "quantize_rows",
    "row_amax",
    "sort_by_expert",
    "swiglu",
    "swiglu_gradient",
    "weight_gradient",
    "widen",
]
