"""The definition of a quantized cache's rows."""

from torch import Tensor

from megatron_nvfp4.formats import CacheFormat, Format
from megatron_nvfp4.numerics.kernels.cpu.convert import quantize_rows
from megatron_nvfp4.numerics.kernels.cpu.dense_product import dense_product
from megatron_nvfp4.numerics.kernels.cpu.steering import steer


def spread(query: Tensor, key: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    query, key = (
        dense_product(x.flatten(0, 1), rotation, None, x.dtype).view(*x.shape[:2], len(rotation))
        for x in (query, key)
    )
    return query, key


def pack_rows(
    query: Tensor, key: Tensor, value: Tensor, key_format: Format | None, value_format: Format | None,
    out_rows: Tensor, lines: Tensor | None,
) -> None:  # fmt: skip
    (tokens, heads, width), size = key.shape, out_rows.shape[2]
    rows, queries = out_rows.new_zeros(tokens * heads, size), query.unflatten(1, (heads, -1)).flatten(0, 1)
    both = _fields(key.flatten(0, 1), key_format, queries), _fields(value.flatten(0, 1), value_format, None)
    for places, fields in zip(CacheFormat(key_format, value_format).fields(width), both, strict=True):
        for place, field in zip(places, fields, strict=True):
            if field is not None:
                rows[:, place] = field.contiguous().view(rows.dtype)
    out_rows[slice(None) if lines is None else lines] = rows.view(tokens, heads, size)


def _fields(x: Tensor, fmt: Format | None, queries: Tensor | None) -> tuple[Tensor | None, ...]:
    """In the order of `CacheFields`."""
    if fmt is None:
        return x, None, None
    codes, scales, found, _ = quantize_rows(x, None, None, fmt, False)
    amax = found.view(-1, 1) if fmt.has_outer_scale else None
    return codes if queries is None else steer(queries, x, codes, scales, amax, fmt), amax, scales
