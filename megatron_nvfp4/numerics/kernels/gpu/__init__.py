"""The operators on a CUDA device, as Triton kernels. None of them waits for the device."""

from megatron_nvfp4.numerics.kernels.gpu.activation import swiglu, swiglu_gradient
from megatron_nvfp4.numerics.kernels.gpu.amax import matrix_amax, row_amax
from megatron_nvfp4.numerics.kernels.gpu.dequantize import widen
from megatron_nvfp4.numerics.kernels.gpu.products import (
    packed_input_gradient,
    packed_product,
    product,
    weight_gradient,
)
from megatron_nvfp4.numerics.kernels.gpu.quantize import quantize_matrices, quantize_rows
from megatron_nvfp4.numerics.kernels.gpu.routing import add_rows, sort_by_expert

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
