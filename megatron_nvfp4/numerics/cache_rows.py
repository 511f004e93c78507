"""Keys and values as a quantized KV cache stores them, in the rows of `formats.CacheFormat`.

A few channels of a key are far larger than the others. A Hadamard rotation spreads them over all channels
before rounding. Queries get the same rotation, which leaves their products with the keys as they were.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.formats import CacheFields, CacheFormat, Format
from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.numerics.quantizer import QuantizedTensor, quantize


def spread(x: Tensor) -> Tensor:
    """Rotates each head, and pads it. The entries are ±1, so products grow by the padded width."""
    return dense.linear(x, _hadamard(x.shape[-1], x.device))


def padded(value: Tensor) -> Tensor:
    missing = CacheFormat.padded(value.shape[-1]) - value.shape[-1]
    return pad(value, (0, missing)) if missing else value


def pack(key: Tensor, value: Tensor, fmt: CacheFormat) -> Tensor:
    """uint8 [tokens, heads, bytes], from `spread` keys and `padded` values. A row depends on no other."""
    pairs = zip(_fields(key, fmt.keys), _fields(value, fmt.values), strict=True)
    fields = [field for pair in pairs for field in pair if field is not None]
    if filler := fmt.row_bytes(key.shape[-1]) - sum(field.shape[-1] for field in fields):
        fields.append(fields[0].new_zeros(*key.shape[:-1], filler))
    return torch.cat(fields, -1)


def unpack(rows: Tensor, width: int, fmt: CacheFormat) -> tuple[Tensor, Tensor]:
    """The keys and values that `pack`'s rows stand for, in BF16."""
    key, value = fmt.fields(width)
    return _widened(rows, key, fmt.keys), _widened(rows, value, fmt.values)


def rounded(x: Tensor, fmt: Format | None) -> Tensor:
    """What `unpack` would give for it. The gradient passes straight through."""
    return x if fmt is None else _in_place_of(x, quantize(x, fmt).dequantize(x.dtype))


def as_cached(key: Tensor, value: Tensor, fmt: CacheFormat) -> tuple[Tensor, Tensor]:
    """For an attention that knows no such cache: both `rounded`, with the keys' rotation undone."""
    with torch.no_grad():
        rotation = _hadamard(key.shape[-1], key.device).float()
        keys = rounded(spread(key.bfloat16()).float(), fmt.keys) @ (rotation / len(rotation))
        values = rounded(padded(value.bfloat16()), fmt.values)[..., : value.shape[-1]]
    return _in_place_of(key, keys), _in_place_of(value, values)


def _in_place_of(x: Tensor, other: Tensor) -> Tensor:
    return other.to(x.dtype) + (x - x.detach())


def _fields(x: Tensor, fmt: Format | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if fmt is None:
        return x.detach().contiguous().view(torch.uint8), None, None
    packed = quantize(x, fmt)
    amax = None if packed.amax is None else packed.amax.view(*x.shape[:-1], 1).view(torch.uint8)
    return packed.codes, amax, packed.scales


def _widened(rows: Tensor, fields: CacheFields, fmt: Format | None) -> Tensor:
    codes, amax, scales = (rows[..., field].contiguous() for field in fields)
    if fmt is None:
        return codes.view(torch.bfloat16)
    outer = amax.flatten().view(torch.float32) if fmt.has_outer_scale else None
    return QuantizedTensor(codes, scales, outer, fmt).dequantize()


@cache
def _hadamard(width: int, device: torch.device) -> Tensor:
    """The first `width` columns of Sylvester's matrix."""
    indices = range(CacheFormat.padded(width))
    signs = [[(-1) ** (row & column).bit_count() for column in range(width)] for row in indices]
    with torch.inference_mode(False):  # a trainer saves it for its backward pass
        return torch.tensor(signs, dtype=torch.bfloat16, device=device)
