"""A 64-bit digest of a tensor's bytes that does not depend on how the tensor is split among ranks.

It is the sum, modulo 2^64, of each 32-bit word times an odd key of its row and an odd key of its column.
So the digests of a tensor's regions add up to the tensor's, a change within one word always shows, and
other changes escape with a chance of about 2^-32 at worst. It guards against faults, not against forgery.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from megatron_nvfp4.transfer.regions import Corner

MODULUS = 2**64
_WORD = 4
_BYTES_AT_A_TIME = 2**20


class Digests:
    """Running sums on a device. Only `read` waits for it."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.sums = torch.zeros(count, dtype=torch.int64, device=device)

    def add(self, place: int, data: Tensor, start: Corner) -> None:
        """`data` holds the bytes of a region that begins at `start`."""
        self.add_all([(place, data, start)])

    def add_all(self, regions: Iterable[tuple[int, Tensor, Corner]]) -> None:
        by_unit = defaultdict(list)
        for place, data, start in regions:
            aligned = start[2] | data.shape[2] | data.data_ptr() | data.stride(0) | data.stride(1)
            by_unit[1 if aligned % _WORD else _WORD].append((place, data, start))
        for unit, alike in by_unit.items():
            if self.sums.is_cuda:
                from megatron_nvfp4.transfer.digest_kernel import add_digests

                add_digests(self.sums, alike, unit)
            else:
                for place, data, start in alike:
                    self.sums[place] += _digest_on_cpu(data, start, unit)

    def read(self) -> list[int]:
        return [value % MODULUS for value in self.sums.tolist()]


def total(digests: Iterable[int]) -> int:
    return sum(digests) % MODULUS


def _digest_on_cpu(data: Tensor, start: Corner, unit: int) -> int:
    words = (data.view(torch.int32) if unit == _WORD else data).numpy().view(f"u{unit}")
    experts, rows, columns = (
        np.arange(first, first + size, step, dtype=np.uint64)
        for first, size, step in zip(start, data.shape, (1, 1, unit), strict=True)
    )
    # A single byte's key is its word's, shifted to the byte's place in that word.
    column_keys = (_keys(columns // _WORD, 3) | 1) << columns % _WORD * 8
    by_row = np.empty(words.shape[:2], np.uint64)
    step = max(_BYTES_AT_A_TIME // words.shape[2], 1)
    for expert, matrix in enumerate(words):
        for first in range(0, len(matrix), step):
            by_row[expert, first : first + step] = matrix[first : first + step] @ column_keys
    return int((by_row * (_keys(experts, 1)[:, None] ^ _keys(rows, 2) | 1)).sum().view(np.int64))


def _keys(indices: np.ndarray, stream: int) -> np.ndarray:
    """SplitMix64 of each index. Both sides must compute the same keys in every release."""
    state = (indices + np.uint64(stream << 40)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state ^ state >> np.uint64(31)
