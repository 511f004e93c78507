"""Keys and values as a quantized KV cache stores them, in the rows of `formats.CacheFormat`.

A few channels of a key are far larger than the others. A Hadamard rotation spreads them over all channels
before rounding. Queries get the same rotation, which leaves their products with the keys as they were.

Rounding still harms keys most, and only through those products. A head's queries resemble each other, so a
key is steered: rounded so that its own token's queries see almost no error. Later ones then see less too.
"""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import CacheFields, CacheFormat, Format
from megatron_nvfp4.numerics.bitwise import dense, operators
from megatron_nvfp4.numerics.operators import format_key
from megatron_nvfp4.numerics.quantizer import QuantizedTensor, quantize


def spread(x: Tensor) -> Tensor:
    """Rotates each head, and pads it. The entries are ±1, so products grow by the padded width."""
    return dense.linear(x, _hadamard(x.shape[-1], x.device))


def padded(value: Tensor) -> Tensor:
    missing = CacheFormat.padded(value.shape[-1]) - value.shape[-1]
    return pad(value, (0, missing)) if missing else value


@torch.no_grad()
def pack(query: Tensor, key: Tensor, value: Tensor, fmt: CacheFormat) -> Tensor:
    """uint8 [tokens, heads, bytes], from `spread` queries and keys, and `padded` values.

    A row depends on its own token alone. `query` must have every head that shares a key.
    """
    keys = _fields(key if fmt.keys is None else _steered(query, key, fmt.keys))
    pairs = zip(keys, _fields(value if fmt.values is None else quantize(value, fmt.values)), strict=True)
    fields = [field for pair in pairs for field in pair if field is not None]
    if filler := fmt.row_bytes(key.shape[-1]) - sum(field.shape[-1] for field in fields):
        fields.append(fields[0].new_zeros(*key.shape[:-1], filler))
    return torch.cat(fields, -1)


def unpack(rows: Tensor, width: int, fmt: CacheFormat) -> tuple[Tensor, Tensor]:
    """The keys and values that `pack`'s rows stand for, in BF16."""
    key, value = fmt.fields(width)
    return _widened(rows, key, fmt.keys), _widened(rows, value, fmt.values)


def as_cached(query: Tensor, key: Tensor, value: Tensor, fmt: CacheFormat) -> tuple[Tensor, Tensor]:
    """For an attention that knows no such cache: what it would give back, with the keys' rotation undone.

    Tensors are [..., heads, width].
    """
    with torch.no_grad():
        rotation = _hadamard(key.shape[-1], key.device).float()
        keys, values = spread(key.bfloat16()), padded(value.bfloat16())
        if fmt.keys:
            keys = _steered(spread(query.bfloat16()), keys, fmt.keys).dequantize(torch.float32)
        if fmt.values:
            values = quantize(values, fmt.values).dequantize()
        keys = keys.float() @ (rotation / len(rotation))
    return in_place_of(key, keys), in_place_of(value, values[..., : value.shape[-1]])


def in_place_of(x: Tensor, rounded: Tensor) -> Tensor:
    """The gradient passes straight through to `x`."""
    return rounded.to(x.dtype) + (x - x.detach())


def _steered(query: Tensor, key: Tensor, fmt: Format) -> QuantizedTensor:
    (*tokens, heads, width), nearest = key.shape, quantize(key, fmt)
    if query.shape[-2] % heads or (*query.shape[:-2], query.shape[-1]) != (*tokens, width):
        raise InputError(f"Queries {tuple(query.shape)} are not those of the keys {tuple(key.shape)}.")
    exact, codes, scales = (part.flatten(0, -2) for part in (key, nearest.codes, nearest.scales))
    queries = query.reshape(-1, query.shape[-2] // heads, width)
    codes = operators.steer(queries, exact, codes, scales, nearest.amax, format_key(fmt))
    return replace(nearest, codes=codes.view_as(nearest.codes))


def _fields(x: Tensor | QuantizedTensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(x, Tensor):
        return x.contiguous().view(torch.uint8), None, None
    amax = None if x.amax is None else x.amax.view(*x.shape[:-1], 1).view(torch.uint8)
    return x.codes, amax, x.scales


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
