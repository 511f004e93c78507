"""Keys and values as a quantized KV cache stores them, in the rows of `formats.CacheFormat`.

A few channels of a key are far larger than the others. A Hadamard rotation spreads them over all channels
before rounding. Queries get the same rotation, which leaves their products with the keys as they were.

Rounding still harms keys most, and only through those products. A head's queries resemble each other, so a
key is steered: rounded so that its own token's queries see almost no error. Later ones then see less too.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import CacheFields, CacheFormat, Format
from megatron_nvfp4.numerics.bitwise import operators
from megatron_nvfp4.numerics.bitwise.dense import require_bf16
from megatron_nvfp4.numerics.operators import optional_key
from megatron_nvfp4.numerics.quantizer import QuantizedTensor

# A wider head's rotation does not fit in a GPU's shared memory.
_WIDEST = 256


class Slots(NamedTuple):
    """Where a sampler keeps one layer's rows."""

    rows: Tensor
    """uint8 [lines, heads, bytes]."""
    lines: Tensor
    """Of the new tokens."""


def spread(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates each head of [tokens, heads, width], and pads it.

    The entries are ±1, so products grow by the padded width.
    """
    _require_own_queries(query, key)
    return _Spread.apply(query, key)


def padded(value: Tensor) -> Tensor:
    missing = CacheFormat.padded(value.shape[-1]) - value.shape[-1]
    return pad(value, (0, missing)) if missing else value


@torch.no_grad()
def pack(query: Tensor, key: Tensor, value: Tensor, fmt: CacheFormat, slots: Slots | None = None) -> Tensor:
    """uint8 [tokens, heads, bytes], from `spread` queries and keys, and `padded` values.

    A row depends on its own token alone. `query` must have every head that shares a key. With `slots`, it
    writes there, and gives all of their rows.
    """
    _require_own_queries(query, key)
    require_bf16(key, value)
    (tokens, heads, width), size = key.shape, fmt.row_bytes(key.shape[2])
    if value.shape != key.shape or width != fmt.padded(width) or width > _WIDEST:
        raise InputError(
            f"Keys {tuple(key.shape)} and values {tuple(value.shape)} must be padded alike, "
            f"to at most {_WIDEST} columns."
        )
    rows, lines = slots or (key.new_empty(tokens, heads, size, dtype=torch.uint8), None)
    if lines is not None and not (
        (rows.dtype, rows.shape[1:], lines.shape) == (torch.uint8, (heads, size), (tokens,))
        and rows.device == lines.device == key.device
        and rows.is_contiguous()
    ):
        raise InputError(
            f"Keys {tuple(key.shape)} on {key.device} do not fit {len(lines)} lines of a cache of "
            f"{rows.dtype} {tuple(rows.shape)} on {rows.device} with {fmt}."
        )
    keys, values = optional_key(fmt.keys), optional_key(fmt.values)
    operators.pack_rows(query, key, value, keys, values, rows, lines)
    return rows


def unpack(rows: Tensor, width: int, fmt: CacheFormat) -> tuple[Tensor, Tensor]:
    """The keys and values that `pack`'s rows stand for, in BF16."""
    key, value = fmt.fields(width)
    return _widened(rows, key, fmt.keys), _widened(rows, value, fmt.values)


def as_cached(query: Tensor, key: Tensor, value: Tensor, fmt: CacheFormat) -> tuple[Tensor, Tensor]:
    """For an attention that knows no such cache: what it would give back, with the keys' rotation undone.

    Tensors are [..., heads, width].
    """
    with torch.no_grad():
        width, rotation = key.shape[-1], _hadamard(key.shape[-1], key.device).float()
        queries, keys, values = (x.bfloat16().reshape(-1, *x.shape[-2:]) for x in (query, key, value))
        rows = pack(*spread(queries, keys), padded(values), fmt)
        key_fields, value_fields = fmt.fields(width)
        keys = _widened(rows, key_fields, fmt.keys, torch.float32) @ (rotation / len(rotation))
        values = _widened(rows, value_fields, fmt.values)[..., : value.shape[-1]]
    return in_place_of(key, keys.view(key.shape)), in_place_of(value, values.view(value.shape))


def in_place_of(x: Tensor, rounded: Tensor) -> Tensor:
    """The gradient passes straight through to `x`."""
    return rounded.to(x.dtype) + (x - x.detach())


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        ctx.rotation = _hadamard(key.shape[2], key.device)
        return operators.spread(query, key, ctx.rotation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        # BF16 products are slow on most CPUs.
        rotation = ctx.rotation if ctx.rotation.is_cuda else ctx.rotation.float()
        return tuple(grad.to(rotation.dtype) @ rotation for grad in grads)


def _require_own_queries(query: Tensor, key: Tensor) -> None:
    require_bf16(query, key)
    if not query.ndim == key.ndim == 3 or query.shape[::2] != key.shape[::2] or query.shape[1] % key.shape[1]:
        raise InputError(f"Queries {tuple(query.shape)} are not those of the keys {tuple(key.shape)}.")


def _widened(
    rows: Tensor, fields: CacheFields, fmt: Format | None, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    codes, amax, scales = (rows[..., field].contiguous() for field in fields)
    if fmt is None:
        return codes.view(torch.bfloat16).to(dtype)
    outer = amax.flatten().view(torch.float32) if fmt.has_outer_scale else None
    return QuantizedTensor(codes, scales, outer, fmt).dequantize(dtype)


@cache
def _hadamard(width: int, device: torch.device) -> Tensor:
    """The first `width` columns of Sylvester's matrix."""
    indices = range(CacheFormat.padded(width))
    signs = [[(-1) ** (row & column).bit_count() for column in range(width)] for row in indices]
    with torch.inference_mode(False):  # a trainer saves it for its backward pass
        return torch.tensor(signs, dtype=torch.bfloat16, device=device)
