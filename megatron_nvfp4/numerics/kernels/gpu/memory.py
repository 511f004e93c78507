"""Hands tensors to kernels: dense, aligned, and by address where experts are allocated apart."""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# Kernel arguments are limited to 4 KiB.
_ADDRESSES_A_LAUNCH = 256
_TABLES_A_MATRIX = 16
_kept = WeakIdKeyDictionary()


def dense(x: Tensor) -> Tensor:
    """`x`, or a copy that 16-byte accesses can read in order."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def whole_heads(x: Tensor) -> Tensor:
    """[rows, heads, width], with a copy only if a head's columns are not neighbours."""
    return x if x.stride(2) == 1 else x.contiguous()


def optional_dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def locate(matrices: list[Tensor]) -> tuple[list[Tensor], tuple[int, ...]]:
    """The matrices made `dense`, and their addresses, which hold while that list is kept."""
    addresses = tuple(map(Tensor.data_ptr, matrices))
    if gcd(16, *addresses) == 16 and all(map(Tensor.is_contiguous, matrices)):
        return matrices, addresses
    return locate([dense(matrix) for matrix in matrices])


def address_table(addresses: tuple[int, ...], like: Tensor, origin: int = 0, shift: int = 0) -> Tensor | None:
    """`(address - origin) >> shift` for each, or None for a single address. `like` is one of the matrices."""
    if len(addresses) == 1:
        return None
    if like.is_cuda and not torch.cuda.is_current_stream_capturing():
        return kept_table(addresses, like, origin, shift, torch.cuda.current_stream())
    # A graph would outlive a kept table, so there they travel as kernel arguments.
    table = like.new_empty(len(addresses), dtype=torch.int64)
    for first in range(0, len(addresses), _ADDRESSES_A_LAUNCH):
        _write_addresses[(1,)](
            table, first, origin, shift, addresses[first : first + _ADDRESSES_A_LAUNCH], num_warps=1
        )
    return table


def kept_table(addresses: tuple[int, ...], owner: Tensor, origin: int, shift: int, stream: object) -> Tensor:
    """Parameters stay where they are, so one copy from the host serves for as long as `owner` lives."""
    tables, key = _kept.setdefault(owner, {}), (addresses, origin, shift, stream)
    if (table := tables.get(key)) is None:
        table = torch.tensor([(address - origin) >> shift for address in addresses], device="cpu")
        table = table.pin_memory().to(owner.device, non_blocking=True) if owner.is_cuda else table
        if len(tables) == _TABLES_A_MATRIX:
            tables.clear()
        tables[key] = table
    return table


@triton.jit(do_not_specialize=["origin", "shift"])
def _write_addresses(
    table: tl.tensor, first: tl.tensor, origin: tl.int64, shift: tl.tensor, addresses: tl.tuple
) -> None:
    for index in tl.static_range(len(addresses)):
        tl.store(table + first + index, (addresses[index].to(tl.int64) - origin) >> shift)


@triton.jit
def matrix_at(first: tl.tensor, table: tl.tensor, index: tl.tensor) -> tl.tensor:
    if table is not None:
        first = tl.multiple_of(tl.load(table + index).to(first.dtype), 16)
    return first
