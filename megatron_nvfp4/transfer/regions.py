"""Names a rectangular part of a checkpoint's tensor, so that ranks with different shards can trade bytes.

Every tensor is seen as bytes in three dimensions: experts, rows, and the bytes of a row.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.packing.modelopt import Stored

type Corner = tuple[int, ...]
ORIGIN = (0, 0, 0)


class Region(NamedTuple):
    """A routed expert's `name` holds `{expert}`, and `dtype` is the type that the checkpoint stores."""

    name: str
    dtype: str
    start: Corner
    stop: Corner

    @classmethod
    def whole(cls, name: str, stored: Stored, experts: int = 1) -> "Region":
        rows = stored.shape[0] if stored.shape else 1
        return cls(name, type_name(stored.dtype), ORIGIN, (experts, rows, stored.nbytes // rows))

    @classmethod
    def from_json(cls, content: Sequence[Any]) -> "Region":
        name, dtype, start, stop = content
        return cls(name, dtype, tuple(start), tuple(stop))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def along(self, dim: int, start: int, stop: int) -> "Region":
        """The same region, but from `start` to `stop` in one dimension."""
        return self._replace(
            start=(*self.start[:dim], start, *self.start[dim + 1 :]),
            stop=(*self.stop[:dim], stop, *self.stop[dim + 1 :]),
        )

    def overlap(self, other: "Region") -> "Region | None":
        start, stop = tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop))
        empty = any(first >= last for first, last in zip(start, stop, strict=True))
        return None if empty else self._replace(start=start, stop=stop)

    def within(self, outer: "Region") -> tuple[slice, ...]:
        """Where it lies in the bytes of a region that contains it."""
        return tuple(
            slice(start - origin, stop - origin)
            for start, stop, origin in zip(self.start, self.stop, outer.start, strict=True)
        )

    def cut(self, others: Iterable["Region"]) -> Iterator["Region"]:
        """Into parts that each lie wholly inside or wholly outside each of the others."""
        corners = [corner for other in others for corner in (other.start, other.stop)]
        edges = [
            sorted({start, stop, *(corner[dim] for corner in corners if start < corner[dim] < stop)})
            for dim, (start, stop) in enumerate(zip(self.start, self.stop, strict=True))
        ]
        for spans in product(*map(pairwise, edges)):
            start, stop = zip(*spans, strict=True)
            yield self._replace(start=start, stop=stop)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_bytes(stack: Tensor) -> Tensor:
    """A view of a stack of tensors, of any type and any number of dimensions, as a region has it."""
    rows = stack.shape[1] if stack.ndim > 1 else 1
    return stack.view(len(stack), rows, -1).view(torch.uint8)


def copy_bytes(target: Tensor, source: Tensor) -> None:
    """Of two regions' bytes. A GPU copies strided rows several times faster eight bytes at a time."""
    sizes = target.shape[2] | int(target.storage_offset()) | int(source.storage_offset())
    if not (sizes | target.stride(0) | target.stride(1) | source.stride(0) | source.stride(1)) % 8:
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)
