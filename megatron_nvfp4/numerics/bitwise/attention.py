"""Causal attention over padded, packed or cached sequences. Tensors are [rows, heads, width]."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.numerics.bitwise import operators
from megatron_nvfp4.numerics.bitwise.autograd import with_gradient_of
from megatron_nvfp4.numerics.bitwise.dense import require_bf16
from megatron_nvfp4.numerics.operators import optional_key
from megatron_nvfp4.numerics.sdpa import attention_without_cudnn


@dataclass(frozen=True)
class Sequences:
    """Where each sequence's tokens lie. Its queries are its last tokens."""

    spans: Tensor
    """int32 [sequences, 4]: the first query's row, the queries, the first key's row, the keys."""
    most_queries: int
    step: int = 1
    """From one token's row to the next one's."""
    slots: Tensor | None = None
    """For a paged cache: int32 rows by position. In place of its first key, a span names its line here."""
    whole: "WholeSequences | None" = None
    """A trainer's, from which the gradient follows. A sampler's attention has none."""


@dataclass(frozen=True)
class WholeSequences:
    """Sequences of `lengths`, one after another, in `count` columns. Rows go by position, then by column.

    Context-parallel `ranks` cut each into twice as many pieces. A rank has all keys, and the queries of an
    early and a late piece, as Megatron gives them out.
    """

    lengths: tuple[int, ...]
    count: int = 1
    rank: int = 0
    ranks: int = 1

    def positions(self) -> Tensor:
        """Of this rank's queries."""
        pieces = [
            torch.arange(one.start, one.stop) for length in self.lengths for one in self._pieces(length)
        ]
        return torch.cat(pieces).repeat_interleave(self.count)

    def places(self) -> Tensor:
        """The row of each of this rank's queries among all keys."""
        rows = torch.arange(sum(self.lengths) * self.count).view(-1, self.count).split(self.lengths)
        return torch.cat([own[one] for own in rows for one in self._pieces(len(own))]).flatten()

    def sequences(self, device: torch.device) -> Sequences:
        spans, first_query, first_key, count = [], 0, 0, self.count
        for length in self.lengths:
            for piece in self._pieces(length):
                queries = piece.stop - piece.start
                spans += [(first_query + at, queries, first_key + at, piece.stop) for at in range(count)]
                first_query += queries * count
            first_key += length * count
        table = torch.tensor(spans, dtype=torch.int32, device=device)
        return Sequences(table, max(span[1] for span in spans), count, whole=self)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """With PyTorch's kernels, for the gradient."""
        rows, outputs = [length * self.count for length in self.lengths], []
        queries = query.split([size // self.ranks for size in rows])
        for length, own, keys, values in zip(
            self.lengths, queries, key.split(rows), value.split(rows), strict=True
        ):
            pieces = self._pieces(length)
            for part, piece in zip(own.chunk(len(pieces)), pieces, strict=True):
                seen = piece.stop * self.count
                outputs.append(_ordinary(part, keys[:seen], values[:seen], count=self.count, scale=scale))
        return torch.cat(outputs)

    def _pieces(self, length: int) -> list[slice]:
        if self.ranks == 1:
            return [slice(0, length)]
        size = length // (2 * self.ranks)
        return [slice(at * size, (at + 1) * size) for at in (self.rank, 2 * self.ranks - 1 - self.rank)]


def spans_of(first_query: Tensor, queries: Tensor, first_key: Tensor, keys: Tensor) -> Tensor:
    return torch.stack([first_query, queries, first_key, keys], dim=1).int()


def attend(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float) -> Tensor:
    require_bf16(query, key, value)
    if key.shape[:2] != value.shape[:2] or key.shape[2] != query.shape[2] or query.shape[1] % key.shape[1]:
        raise InputError(
            f"Queries {tuple(query.shape)}, keys {tuple(key.shape)} and values {tuple(value.shape)} must "
            "have a value for each key, keys as wide as queries, and equally many query heads for each."
        )
    layout = sequences.spans, sequences.slots, sequences.step, sequences.most_queries

    def exact(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return operators.attend(query, key, value, *layout, scale)

    if sequences.whole is None:
        return exact(query, key, value)
    return with_gradient_of(partial(sequences.whole.attend, scale=scale), exact, query, key, value)


def attend_packed(
    query: Tensor, rows: Tensor, fmt: CacheFormat, sequences: Sequences, scale: float
) -> Tensor:
    """To the rows of a quantized cache. It has no gradient."""
    require_bf16(query)
    (_, heads, width), (_, groups, size) = query.shape, rows.shape
    if (rows.dtype, size, width) != (torch.uint8, fmt.row_bytes(width), fmt.padded(width)) or heads % groups:
        raise InputError(
            f"Queries {tuple(query.shape)} do not fit a cache of {rows.dtype} {tuple(rows.shape)} with {fmt}."
        )
    keys, values = optional_key(fmt.keys), optional_key(fmt.values)
    layout = sequences.spans, sequences.slots, sequences.step, sequences.most_queries
    return operators.attend_packed(query, rows, keys, values, *layout, scale)


def _ordinary(*tensors: Tensor, count: int, scale: float) -> Tensor:
    query, key, value = (tensor.unflatten(0, (-1, count)).permute(1, 2, 0, 3) for tensor in tensors)
    queries, keys = query.shape[2], key.shape[2]
    mask = None if queries == keys else causal_lower_right(queries, keys)
    out = attention_without_cudnn(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return out.permute(2, 0, 1, 3).flatten(0, 1)
