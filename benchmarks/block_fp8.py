"""The FP8 of Qwen's and DeepSeek's checkpoints, which is the baseline on Hopper."""

import torch

from megatron_nvfp4.numerics.minifloat import E4M3_MAX

BLOCK = 128
QUANTIZATION_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}


def encode_fp8(weights):
    """The codes of a matrix or a stack of them, and a float32 scale for each block."""
    blocks = weights.float().unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / E4M3_MAX
    codes = (blocks / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return codes.view(weights.shape), scales.squeeze((-3, -1))
