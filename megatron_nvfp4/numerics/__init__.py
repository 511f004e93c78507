"""Number formats, quantizers and quantized linears. docs/numerics.md defines the arithmetic."""

from megatron_nvfp4.formats import MXFP8, NVFP4
from megatron_nvfp4.numerics.bitwise.logprobs import token_logprobs
from megatron_nvfp4.numerics.quantizer import QuantizedTensor, quantize
from megatron_nvfp4.numerics.swizzle import swizzle_scales

__all__ = ["MXFP8", "NVFP4", "QuantizedTensor", "quantize", "swizzle_scales", "token_logprobs"]
