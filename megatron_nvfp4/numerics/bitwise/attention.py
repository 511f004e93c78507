"""Causal attention over padded, packed or cached sequences. Tensors are [rows, heads, width]."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.bitwise import operators
from megatron_nvfp4.numerics.bitwise.autograd import with_gradient_of
from megatron_nvfp4.numerics.bitwise.dense import require_bf16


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


def spans_of(first_query: Tensor, queries: Tensor, first_key: Tensor, keys: Tensor) -> Tensor:
    return torch.stack([first_query, queries, first_key, keys], dim=1).int()


def attend(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float) -> Tensor:
    """For a sampler: it has no gradient."""
    require_bf16(query, key, value)
    if key.shape != value.shape or key.shape[2] != query.shape[2] or query.shape[1] % key.shape[1]:
        raise InputError(
            f"Queries {tuple(query.shape)}, keys {tuple(key.shape)} and values {tuple(value.shape)} must "
            "have one width, and equally many query heads for each key head."
        )
    layout = sequences.spans, sequences.slots, sequences.step, sequences.most_queries
    return operators.attend(query, key, value, *layout, scale)


def attend_padded(query: Tensor, key: Tensor, value: Tensor, count: int, scale: float) -> Tensor:
    """`count` sequences, padded on the right, in Megatron's order of rows: by position, then by sequence."""
    first = torch.arange(count, device=query.device)
    lengths = torch.full_like(first, len(query) // count)
    sequences = Sequences(spans_of(first, lengths, first, lengths), len(query) // count, step=count)
    exact = partial(attend, sequences=sequences, scale=scale)
    return with_gradient_of(partial(_ordinary, count=count, scale=scale), exact, query, key, value)


def attend_packed(query: Tensor, key: Tensor, value: Tensor, edges: list[int], scale: float) -> Tensor:
    """Sequences one after another. `edges` rise from 0 to the number of rows."""
    sizes = [end - start for start, end in pairwise(edges)]
    first, lengths = torch.tensor([edges[:-1], sizes], device=query.device)
    sequences = Sequences(spans_of(first, lengths, first, lengths), max(sizes))

    def ordinary(*tensors: Tensor) -> Tensor:
        parts = zip(*(tensor.split(sizes) for tensor in tensors), strict=True)
        return torch.cat([_ordinary(*part, count=1, scale=scale) for part in parts])

    return with_gradient_of(ordinary, partial(attend, sequences=sequences, scale=scale), query, key, value)


def _ordinary(*tensors: Tensor, count: int, scale: float) -> Tensor:
    query, key, value = (tensor.unflatten(0, (-1, count)).permute(1, 2, 0, 3) for tensor in tensors)
    out = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return out.permute(2, 0, 1, 3).flatten(0, 1)
