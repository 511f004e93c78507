"""The digests of any number of regions on a GPU, in one launch and one pass over their bytes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.transfer.regions import Corner

_ROWS, _COLUMNS = 32, 128


def add_digests(sums: Tensor, regions: Sequence[tuple[int, Tensor, Corner]], unit: int) -> None:
    """Each region has its place in `sums`, its bytes and its start. They are read `unit` bytes at a time."""
    table, tiles = [], 0
    for place, data, start in regions:
        experts, rows, width = data.shape
        table.append((tiles, place, data.data_ptr(), *data.stride()[:2], rows, width, *start))
        tiles += experts * -(-rows // _ROWS)
    with torch.cuda.device_of(sums):
        entries, word = torch.tensor(table).to(sums.device), tl.uint8 if unit == 1 else tl.uint32
        _digest[(tiles,)](sums, entries, len(table), unit, word, _ROWS, _COLUMNS)


@triton.jit
def _key(index, STREAM: tl.constexpr):  # type: ignore[no-untyped-def]
    state = (index.to(tl.uint64) + (STREAM << 40)) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit(do_not_specialize=["count"])
def _digest(  # type: ignore[no-untyped-def]
    sums, table, count, UNIT: tl.constexpr, WORD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    tile, low, high = tl.program_id(0), count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + 10 * middle) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    entry = table + 10 * low
    rows, columns = tl.load(entry + 5), (tl.load(entry + 6) // UNIT).to(tl.int32)
    within, tiles_an_expert = tile - tl.load(entry), tl.cdiv(rows, ROWS)
    expert, row = within // tiles_an_expert, within % tiles_an_expert * ROWS + tl.arange(0, ROWS)
    address = tl.load(entry + 2) + expert * tl.load(entry + 3)
    words = address.to(tl.pointer_type(WORD))
    starts, first_byte = words + row[:, None] * (tl.load(entry + 4) // UNIT), tl.load(entry + 9)
    products = tl.zeros((ROWS, COLUMNS), tl.uint64)
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(starts + column[None, :], (row < rows)[:, None] & (column < columns)[None, :], 0)
        byte = first_byte + column * UNIT
        keys = (_key(byte // 4, 3) | 1) << (byte % 4 * 8).to(tl.uint64)
        products += values.to(tl.uint64) * keys[None, :]
    row_key = (_key(tl.load(entry + 7) + expert, 1) ^ _key(tl.load(entry + 8) + row, 2)) | 1
    digest = tl.sum(tl.sum(products, 1) * row_key, 0).to(tl.int64, bitcast=True)
    tl.atomic_add(sums + tl.load(entry + 1), digest, sem="relaxed")
