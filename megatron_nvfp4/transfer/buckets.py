"""Lays weights out in flat buffers, so that an update takes few transfers."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.formats import Format
from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.models.weight_names import RowOrder, WeightId
from megatron_nvfp4.packing.modelopt import Stored, field_name, stored_fields

_WIDEST_ACCESS = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedWeight:
    """One weight in canonical form, or a run of a layer's experts. It travels whole."""

    weight: WeightId
    format: Format | None
    parts: dict[str, tuple[int, ...]]
    """The Hugging Face tensors that make up its rows."""
    owners: tuple[int, ...]
    """The rank that packs each tensor-parallel shard."""
    shard_shape: tuple[int, ...]
    shard_dim: int | None
    matrices: range
    """Its places in the table of amaxes."""
    order: RowOrder | None = None
    """With `shard_dim`, what `join_shards` needs."""
    float32: bool = False

    @cached_property
    def fields(self) -> dict[str, Stored]:
        """Stacks with a first dimension of `len(matrices)`. Scalars have a column for each part."""
        each = [stored_fields(shape, self.format, self.float32) for shape in self.parts.values()]
        return {
            field: Stored(
                dtype, (len(self.matrices), sum((*part[field].shape, 1)[0] for part in each), *shape[1:])
            )
            for field, (dtype, shape) in each[0].items()
        }

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.fields.values())

    def cut(self, most_bytes: int) -> Iterator["PackedWeight"]:
        if (experts := self.weight.experts) is None:
            yield self
            return
        runs = -(-len(experts) // max(most_bytes * len(experts) // self.nbytes, 1))
        for run in range(runs):
            kept = slice(len(experts) * run // runs, len(experts) * (run + 1) // runs)
            yield replace(
                self, weight=replace(self.weight, experts=experts[kept]), matrices=self.matrices[kept]
            )


class Entry(NamedTuple):
    """A tensor as engines and checkpoints name it."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int
    expert: int | None


class Bucket:
    """Has no padding, which SGLang's format forbids. The order keeps everything aligned instead."""

    def __init__(self, blocks: Sequence[PackedWeight]) -> None:
        self.blocks = blocks
        self.spans: dict[tuple[PackedWeight, str], slice] = {}
        self.nbytes = 0
        stacks = [(block, field, stored) for block in blocks for field, stored in block.fields.items()]
        for block, field, stored in sorted(stacks, key=lambda stack: -_alignment_kept(stack[2])):
            self.spans[block, field] = slice(self.nbytes, self.nbytes + stored.nbytes)
            self.nbytes += stored.nbytes

    @cached_property
    def entries(self) -> list[Entry]:
        entries = []
        for (block, field), span in self.spans.items():
            start = span.start
            parts = [
                (field_name(name, field), stored, stored.nbytes)
                for name, shape in block.parts.items()
                for stored in [stored_fields(shape, block.format, block.float32)[field]]
            ]
            for expert in block.weight.experts or [None]:
                for name, stored, size in parts:
                    entries.append(
                        Entry(name.replace(EXPERT, str(expert)), *stored, start, start + size, expert)
                    )
                    start += size
        return entries


class FilledBucket:
    """A bucket and the reused memory that holds it when its turn comes."""

    def __init__(self, bucket: Bucket, buffer: Tensor, amax: Tensor) -> None:
        self.bucket, self.data, self.amax = bucket, buffer[: bucket.nbytes], amax
        self.stacks = {
            (block, field): self.data[span].view(block.fields[field].dtype).view(block.fields[field].shape)
            for (block, field), span in bucket.spans.items()
        }

    def tensors(self, device: torch.device | str) -> dict[str, Tensor]:
        data = self.data.to(device)
        return {
            entry.name: data[entry.start : entry.stop].view(entry.dtype).view(entry.shape)
            for entry in self.bucket.entries
        }


def fill_buckets(blocks: Sequence[PackedWeight], most_bytes: int) -> list[Bucket]:
    """In order. Only a single matrix that is larger than `most_bytes` makes a bucket larger."""
    groups: list[list[PackedWeight]] = [[]]
    size = 0
    for block in (run for whole in blocks for run in whole.cut(most_bytes)):
        if groups[-1] and size + block.nbytes > most_bytes:
            groups.append([])
            size = 0
        groups[-1].append(block)
        size += block.nbytes
    return [Bucket(group) for group in groups]


def buffer_sizes(buckets: Sequence[Bucket], budget: int) -> list[int]:
    """As many buffers as the budget allows, used in turn; at least two, so that packing overlaps sending."""
    sizes = [bucket.nbytes for bucket in buckets]
    # The first buckets each take a buffer of their own, so no more than this can fit.
    most = max(bisect_right(list(accumulate(sizes)), budget), min(len(sizes), 2))
    for count in range(most, 0, -1):
        buffers = [max(sizes[first::count]) for first in range(count)]
        if sum(buffers) <= budget or count <= 2:
            break
    return buffers


def _alignment_kept(stored: Stored) -> int:
    return _WIDEST_ACCESS if stored.nbytes % _WIDEST_ACCESS == 0 else stored.dtype.itemsize
