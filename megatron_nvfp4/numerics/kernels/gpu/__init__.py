"""The operators on a CUDA device, as Triton kernels. None of them waits for the device."""

from megatron_nvfp4.numerics.kernels.gpu.activation import swiglu, swiglu_gradient
from megatron_nvfp4.numerics.kernels.gpu.amax import matrix_amax, row_amax
from megatron_nvfp4.numerics.kernels.gpu.attention import attend
from megatron_nvfp4.numerics.kernels.gpu.cache_rows import pack_rows, spread
from megatron_nvfp4.numerics.kernels.gpu.dense_product import dense_product, head_product
from megatron_nvfp4.numerics.kernels.gpu.dequantize import widen
from megatron_nvfp4.numerics.kernels.gpu.expert_layer import packed_experts
from megatron_nvfp4.numerics.kernels.gpu.gated_delta import convolve, delta_rule
from megatron_nvfp4.numerics.kernels.gpu.log_softmax import log_normalizer, logprob_gradient
from megatron_nvfp4.numerics.kernels.gpu.packed_attention import attend_packed
from megatron_nvfp4.numerics.kernels.gpu.products import (
    packed_input_gradient,
    packed_product,
    product,
    weight_gradient,
)
from megatron_nvfp4.numerics.kernels.gpu.quantize import (
    quantize_matrices,
    quantize_matrices_into,
    quantize_rows,
)
from megatron_nvfp4.numerics.kernels.gpu.router import route
from megatron_nvfp4.numerics.kernels.gpu.routing import add_rows
from megatron_nvfp4.numerics.kernels.gpu.rowwise import add_and_norm, gated_norm, rms_norm, rotate
from megatron_nvfp4.numerics.kernels.gpu.sorting import sort_by_expert

__all__ = [
    "add_and_norm",
    "add_rows",
    "attend",
    "attend_packed",
    "convolve",
    "delta_rule",
    "dense_product",
    "gated_norm",
    "head_product",
    "log_normalizer",
    "logprob_gradient",
    "matrix_amax",
    "pack_rows",
    "packed_experts",
    "packed_input_gradient",
    "packed_product",
    "product",
    "quantize_matrices",
    "quantize_matrices_into",
    "quantize_rows",
    "rms_norm",
    "rotate",
    "route",
    "row_amax",
    "sort_by_expert",
    "spread",
    "swiglu",
    "swiglu_gradient",
    "weight_gradient",
    "widen",
]
