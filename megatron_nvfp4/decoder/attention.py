"""Rotates queries and keys, caches keys and values, and attends. Tensors are [rows, heads, width]."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.numerics.bitwise import dense, operators
from megatron_nvfp4.numerics.bitwise.attention import Sequences, attend, attend_packed
from megatron_nvfp4.numerics.bitwise.autograd import with_gradient_of
from megatron_nvfp4.numerics.bitwise.gated_delta import States
from megatron_nvfp4.numerics.bitwise.rotary import Rotary, rotate
from megatron_nvfp4.numerics.cache_rows import Slots, in_place_of, pack, padded, spread, unpack


class Cache(Protocol):
    def __call__(self, layer: int, /, *new: Tensor) -> tuple[Tensor, ...]:
        """Takes the batch's keys and values, latents or packed rows. Gives all that its `sequences` name."""


class RowCache(Protocol):
    def __call__(self, layer: int, heads: int, row_bytes: int, /) -> Slots:
        """Of a layer whose cache is quantized."""


class StateCache(Protocol):
    def __call__(self, layer: int, window: tuple[int, ...], matrix: tuple[int, ...], /) -> States:
        """Of a gated delta layer, in which one sequence's states have these shapes."""


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass, in rows."""

    positions: Tensor
    longest: int
    """No position reaches it."""
    sequences: Sequences
    cache: Cache
    formats: Mapping[int, CacheFormat] = field(default_factory=dict)
    """Of the layers whose cache is quantized."""
    states: StateCache | None = None
    """A sampler's. A trainer's sequences are whole."""
    rows: RowCache | None = None
    """A sampler's, into which packed rows are written directly. Without it, they go through `cache`."""


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    epsilon: float
    zero_centered: bool


def attention(
    query: Tensor, key: Tensor, value: Tensor, batch: Batch, layer: int, rotary: Rotary, scale: float,
    norms: HeadNorms | None = None,
) -> Tensor:  # fmt: skip
    """[rows, heads * width]. Every side attends to what its cache gives back, the new tokens included.

    A sampler passes `norms`, which then cost no launch of their own. Megatron has applied them already.
    """
    angles = rotary.table(batch.longest, query.device), batch.positions, rotary.interleaved
    if norms is None:
        query, key = rotate(query, key, *angles)
    else:
        query, key = operators.rotate(query, key, *norms, *angles, False)
    return cache_and_attend(query, key, value, batch, layer, scale).flatten(1)


def gated(attended: Tensor, gate: Tensor) -> Tensor:
    """The gate has an entry for each of the attention's results, in any shape."""
    return attended * dense.sigmoid(gate).reshape(attended.shape)


def cache_and_attend(
    query: Tensor, key: Tensor, value: Tensor, batch: Batch, layer: int, scale: float
) -> Tensor:
    fmt, sequences, width = batch.formats.get(layer), batch.sequences, value.shape[2]
    if fmt is None:
        keys, values = batch.cache(layer, key, value)
        return attend(query, keys, values, sequences, scale)
    (query, key), value, scale = spread(query, key), padded(value), scale / fmt.padded(width)
    if batch.rows is None:
        (rows,) = batch.cache(layer, pack(query, key, value, fmt))
    else:
        rows = pack(query, key, value, fmt, batch.rows(layer, key.shape[1], fmt.row_bytes(width)))
    if (whole := sequences.whole) is None or not torch.is_grad_enabled():
        return attend_packed(query, rows, fmt, sequences, scale)[..., :width]

    def ordinary(query: Tensor, *exact: Tensor) -> Tensor:
        keys, values = map(in_place_of, exact, unpack(rows, width, fmt))
        return whole.attend(query, keys, values, scale)

    # A trainer's cache only gathers other ranks' tokens, and must carry their gradients back.
    return with_gradient_of(
        ordinary,
        lambda q, *_: attend_packed(q, rows, fmt, sequences, scale),
        query,
        *batch.cache(layer, key, value),
    )[..., :width]
