"""Attention to a quantized cache. Only the rows that a batch reads are widened, and only for that call."""

import torch
from torch import Tensor

from megatron_nvfp4.formats import CacheFormat, Format
from megatron_nvfp4.numerics.cache_rows import unpack
from megatron_nvfp4.numerics.kernels.cpu.exponentials import attend


def attend_packed(
    query: Tensor, rows: Tensor, key_format: Format | None, value_format: Format | None, spans: Tensor,
    slots: Tensor | None, step: int, most_queries: int, scale: float,
) -> Tensor:  # fmt: skip
    if slots is not None:
        slots = slots[spans[:, 2], : int(spans[:, 3].max())]
        is_read = torch.arange(slots.shape[1]) < spans[:, 3:]
        lines, places = slots[is_read].unique(return_inverse=True)
        rows, slots = rows[lines], slots.masked_scatter(is_read, places.to(slots.dtype))
        spans = spans.clone()
        spans[:, 2] = torch.arange(len(spans))
    keys, values = unpack(rows, query.shape[2], CacheFormat(key_format, value_format))
    return attend(query, keys, values, spans, slots, step, most_queries, scale)
