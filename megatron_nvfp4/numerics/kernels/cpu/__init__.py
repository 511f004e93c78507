"""The operators on a CPU: compiled loops for formats and forward passes, and PyTorch for gradients."""

from megatron_nvfp4.numerics.kernels.cpu.cache_rows import pack_rows, spread
from megatron_nvfp4.numerics.kernels.cpu.convert import (
    matrix_amax,
    quantize_matrices,
    quantize_matrices_into,
    quantize_rows,
    row_amax,
    widen,
)
from megatron_nvfp4.numerics.kernels.cpu.dense_product import dense_product, head_product
from megatron_nvfp4.numerics.kernels.cpu.exponentials import attend
from megatron_nvfp4.numerics.kernels.cpu.gated_delta import convolve, delta_rule
from megatron_nvfp4.numerics.kernels.cpu.packed_attention import attend_packed
from megatron_nvfp4.numerics.kernels.cpu.products import (
    packed_input_gradient,
    packed_product,
    product,
    weight_gradient,
)
from megatron_nvfp4.numerics.kernels.cpu.routing import add_rows, packed_experts, sort_by_expert
from megatron_nvfp4.numerics.kernels.cpu.rowwise import (
    add_and_norm,
    gated_norm,
    log_normalizer,
    logprob_gradient,
    rms_norm,
    rotate,
    route,
    swiglu,
)
from megatron_nvfp4.numerics.reference import swiglu_gradient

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
