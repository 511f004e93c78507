"""A 64-bit digest of a tensor's bytes that does not depend on how the tensor is split among ranks.

It is the sum, modulo 2^64, of each 32-bit word times an odd key of its row and an odd key of its column.
So the digests of a tensor's windows add up to the tensor's, a change within one word always shows, and
other changes escape with a chance of about 2^-32 at worst. It guards against faults, not against forgery.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from megatron_nvfp4.packing.windows import Corner

MODULUS = 2**64
_WORD = 4
_BYTES_AT_A_TIME = 2**20


class Digests:
    """Running sums on a device. Only `read` waits for it."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._sums = torch.zeros(count, dtype=torch.int64, device=device)

    def add(self, place: int, data: Tensor, start: Corner) -> None:
        """`data` holds the bytes of a window that begins at `start`."""
        aligned = (start[2], data.shape[2], data.storage_offset(), *data.stride()[:2])
        unit = 1 if any(size % _WORD for size in aligned) else _WORD
        words = data.view(torch.int32) if unit == _WORD else data
        column_keys = _column_keys(start[2], start[2] + data.shape[2], unit, data.device)
        expert_keys = _keys(start[0], start[0] + data.shape[0], 1, data.device)
        row_keys = _keys(start[1], start[1] + data.shape[1], 2, data.device)
        if data.is_cuda:
            from megatron_nvfp4.packing.digest_kernel import add_digest

            add_digest(self._sums, place, words, expert_keys, row_keys, column_keys)
        else:
            self._sums[place] += _digest_on_cpu(words, expert_keys, row_keys, column_keys)

    def read(self) -> list[int]:
        return [value % MODULUS for value in self._sums.tolist()]


def total(digests: Iterable[int]) -> int:
    return sum(digests) % MODULUS


def _digest_on_cpu(words: Tensor, expert_keys: Tensor, row_keys: Tensor, column_keys: Tensor) -> Tensor:
    unsigned = words.numpy().view(f"u{words.element_size()}")
    by_row = np.empty(words.shape[:2], np.int64)
    step = max(_BYTES_AT_A_TIME // words.shape[2], 1)
    for expert, matrix in enumerate(unsigned):
        for first in range(0, len(matrix), step):
            by_row[expert, first : first + step] = matrix[first : first + step] @ column_keys.numpy()
    return (torch.from_numpy(by_row) * (expert_keys[:, None] ^ row_keys | 1)).sum()


@lru_cache(4096)
def _keys(start: int, stop: int, stream: int, device: torch.device) -> Tensor:
    """SplitMix64 of each index. Both sides must compute the same keys in every release."""
    state = (np.arange(start, stop, dtype=np.uint64) + np.uint64(stream << 40)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return torch.from_numpy((state ^ state >> np.uint64(31)).view(np.int64)).to(device)


@lru_cache(4096)
def _column_keys(start: int, stop: int, unit: int, device: torch.device) -> Tensor:
    """A single byte's key is its word's, shifted to the byte's place in that word."""
    places = torch.arange(start, stop, unit)
    words = _keys(0, -(-stop // _WORD), 3, torch.device("cpu")) | 1
    return (words[places // _WORD] << places % _WORD * 8).to(device)
