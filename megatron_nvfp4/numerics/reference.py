"""The definition of every byte, in plain PyTorch.

Each operation is one float32 rounding and the brackets are part of the definition: they
reproduce TransformerEngine's kernels. Inputs are matrices; `amax` has one entry a row.
"""

import torch
from torch import Tensor

from megatron_nvfp4.formats import MXFP8, NVFP4, Format
from megatron_nvfp4.numerics import minifloat

_FLOAT32_MAX = torch.finfo(torch.float32).max


def quantize_nvfp4(x: Tensor, amax: Tensor, fmt: NVFP4) -> tuple[Tensor, Tensor]:
    """Returns packed E2M1 codes [rows, columns / 2] and E4M3 scales [rows, columns / 16]."""
    blocks = x.float().unflatten(1, (-1, fmt.block_size))
    amax = amax.view(-1, 1, 1)
    encode = _divide(fmt.ceiling, amax).clamp(max=_FLOAT32_MAX)
    encode = torch.where((amax > 0) & (encode > 0), encode, 1.0)
    decode = _divide(1, encode)

    peak = _block_peak(blocks)
    if fmt.block == "16x16":
        peak = peak.unflatten(0, (-1, 16)).amax(1).repeat_interleave(16, dim=0)

    if fmt.four_over_six is None:
        codes, scales = _encode_blocks(blocks, peak * (encode * (1 / 6)), decode)
    else:
        target = _divide(peak, 6) * encode
        codes6, scales6 = _encode_blocks(blocks, target, decode)
        codes4, scales4 = _encode_blocks(blocks, target * 1.5, decode)
        error6 = _block_error(blocks, codes6, scales6, amax, encode, fmt)
        error4 = _block_error(blocks, codes4, scales4, amax, encode, fmt)
        codes = torch.where(error4 < error6, codes4, codes6)
        scales = torch.where(error4 < error6, scales4, scales6)
    return minifloat.pack_nibbles(codes.flatten(1)), scales.squeeze(-1)


def quantize_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns E4M3 codes [rows, columns] and E8M0 scales [rows, columns / 32]."""
    blocks = x.float().unflatten(1, (-1, MXFP8.block_size))
    scales = minifloat.encode_e8m0(_block_peak(blocks) * (1 / minifloat.E4M3_MAX))
    codes = minifloat.encode_e4m3(blocks * minifloat.decode_e8m0(254 - scales))
    return codes.flatten(1), scales.squeeze(-1)


def products(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    """Each element times its block scale, exactly: what the tensor cores multiply."""
    if isinstance(fmt, MXFP8):
        return _scale_blocks(minifloat.decode_e4m3(codes), minifloat.decode_e8m0(scales), fmt)
    return _scale_blocks(_e2m1_values(codes), minifloat.decode_e4m3(scales), fmt)


def dequantize(codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: Format) -> Tensor:
    """The float32 values that the bytes stand for."""
    if isinstance(fmt, MXFP8):
        return products(codes, scales, fmt)
    assert amax is not None
    factors = (minifloat.decode_e4m3(scales) * amax.view(-1, 1)) * (1 / fmt.ceiling)
    return _scale_blocks(_e2m1_values(codes), factors, fmt)


def apply_outer_scales(
    total: Tensor, x_amax: Tensor | None, x_format: Format | None, weight_amax: Tensor, fmt: Format
) -> Tensor:
    """Turns float32 sums of `products` into x·Wᵀ, as Blackwell does. No `x_amax` is weights-only."""
    assert isinstance(fmt, NVFP4)
    if x_amax is None:
        return total * (weight_amax[:, None] * (1 / fmt.ceiling))
    assert isinstance(x_format, NVFP4)
    amax = (x_amax * weight_amax)[:, None]
    unit = 1 / (x_format.ceiling * fmt.ceiling)
    return (total * unit) * amax if x_format.scaling == "per_token" else total * (amax * unit)


def swiglu(hidden: Tensor, probs: Tensor) -> Tensor:
    """Megatron's weighted SwiGLU: gate columns, then up columns; float32 inside, one rounding."""
    gate, up = hidden.float().chunk(2, dim=1)
    return ((torch.nn.functional.silu(gate) * up) * probs.float()[:, None]).to(hidden.dtype)


def swiglu_gradient(grad: Tensor, hidden: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `swiglu` for `hidden` and for `probs`."""
    gate, up = hidden.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    silu, grad = gate * sigmoid, grad.float()
    weighted = grad * probs.float()[:, None]
    halves = weighted * up * (sigmoid + silu * (1 - sigmoid)), weighted * silu
    return torch.cat(halves, dim=1).to(hidden.dtype), (grad * silu * up).sum(1).to(probs.dtype)


def _divide(numerator: Tensor | int, denominator: Tensor | int) -> Tensor:
    # With a Python number on either side, PyTorch may multiply by a rounded reciprocal instead.
    if isinstance(numerator, int):
        assert isinstance(denominator, Tensor)
        return denominator.new_full((), numerator) / denominator
    if isinstance(denominator, int):
        denominator = numerator.new_full((), denominator)
    return numerator / denominator


def _block_peak(blocks: Tensor) -> Tensor:
    # Like the hardware's maximum, this skips NaN.
    return blocks.abs().nan_to_num(nan=0.0, posinf=torch.inf).amax(-1, keepdim=True)


def _encode_blocks(blocks: Tensor, target_scale: Tensor, decode: Tensor) -> tuple[Tensor, Tensor]:
    scales = minifloat.encode_e4m3(target_scale)
    inverse = _divide(1, minifloat.decode_e4m3(scales) * decode).clamp(max=_FLOAT32_MAX)
    return minifloat.encode_e2m1(blocks * inverse), scales


def _block_error(
    blocks: Tensor, codes: Tensor, scales: Tensor, amax: Tensor, encode: Tensor, fmt: NVFP4
) -> Tensor:
    product = minifloat.decode_e2m1(codes) * minifloat.decode_e4m3(scales)
    if fmt.fast_error:
        difference = product - blocks * encode
    else:
        difference = _divide(product * amax, fmt.ceiling) - blocks
    terms = difference.abs() if fmt.four_over_six == "mae" else difference * difference

    # The order of the sum decides near-ties: left to right, then a tile's rows by halves.
    total = terms[..., 0:1]
    for column in range(1, fmt.block_size):
        total = total + terms[..., column : column + 1]
    if fmt.block == "16x16":
        tiles = total.unflatten(0, (-1, 16))
        for half in (8, 4, 2, 1):
            tiles = tiles[:, :half] + tiles[:, half:]
        total = tiles.squeeze(1).repeat_interleave(16, dim=0)
    return total


def _e2m1_values(packed: Tensor) -> Tensor:
    return minifloat.decode_e2m1(minifloat.unpack_nibbles(packed))


def _scale_blocks(values: Tensor, factors: Tensor, fmt: Format) -> Tensor:
    return (values.unflatten(-1, (-1, fmt.block_size)) * factors.unsqueeze(-1)).flatten(-2)
