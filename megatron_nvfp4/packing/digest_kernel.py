"""The digest on a GPU, in one pass over the bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 32, 128


def add_digest(
    sums: Tensor, place: int, words: Tensor, expert_keys: Tensor, row_keys: Tensor, column_keys: Tensor
) -> None:
    experts, rows, columns = words.shape
    with torch.cuda.device_of(words):
        _digest[triton.cdiv(rows, _ROWS), experts](
            sums,
            place,
            words,
            expert_keys,
            row_keys,
            column_keys,
            rows,
            columns,
            *words.stride()[:2],
            _ROWS,
            _COLUMNS,
        )


@triton.jit(do_not_specialize=["place", "rows"])
def _digest(  # type: ignore[no-untyped-def]
    sums,
    place,
    words,
    expert_keys,
    row_keys,
    column_keys,
    rows,
    columns,
    expert_stride,
    row_stride,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    expert = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts = words + expert * expert_stride + row[:, None] * row_stride
    products = tl.zeros((ROWS, COLUMNS), tl.int64)
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(starts + column[None, :], (row < rows)[:, None] & (column < columns)[None, :], 0)
        keys = tl.load(column_keys + column, column < columns, 0)
        products += (values.to(tl.int64) & 0xFFFFFFFF) * keys[None, :]
    row_key = (tl.load(expert_keys + expert) ^ tl.load(row_keys + row, row < rows, 0)) | 1
    tl.atomic_add(sums + place, tl.sum(tl.sum(products, 1) * row_key, 0), sem="relaxed")
