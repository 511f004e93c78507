"""The signatures of bitwise mode's operators, in the manner of `numerics.operators`."""

import torch
from torch import Tensor

from megatron_nvfp4.numerics.operators import operator


@operator
def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x·Wᵀ + bias in float32, rounded once to `dtype`."""
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)


@operator
def head_product(x: Tensor, weights: Tensor) -> Tensor:
    """`dense_product` of [rows, heads, inputs] with each head's own [outputs, inputs], in any layout."""
    return x.new_empty(*x.shape[:2], weights.shape[1])


@operator
def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    """A zero-centred weight is the gain less one. That one is added in float32."""
    return x.new_empty(x.shape)


@operator
def add_and_norm(
    x: Tensor, branch: Tensor, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """The rounded sum, and its `rms_norm`."""
    return x.new_empty(x.shape), x.new_empty(x.shape)


@operator
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`rms_norm` of [rows, heads, width], times the gate's SiLU before the rounding."""
    return x.new_empty(x.shape)


@operator
def rotate(
    query: Tensor, key: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, eps: float,
    zero_centered: bool, table: Tensor, positions: Tensor, interleaved: bool, backwards: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Turns [tokens, heads, width], after each head's `rms_norm` if there is a gain.

    A line of `table` holds cosines, then sines. Each product is rounded.
    """
    return query.new_empty(query.shape), key.new_empty(key.shape)


@operator
def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, slots: Tensor | None,
    step: int, most_queries: int, scale: float,
) -> Tensor:  # fmt: skip
    """Causal attention over `attention.Sequences`. Queries of no sequence get zeros."""
    return query.new_empty(*query.shape[:2], value.shape[2])


@operator
def attend_packed(
    query: Tensor, rows: Tensor, key_format: str | None, value_format: str | None, spans: Tensor,
    slots: Tensor | None, step: int, most_queries: int, scale: float,
) -> Tensor:  # fmt: skip
    """`attend` to the rows of `cache_rows.pack`, with queries as wide as its keys and values."""
    return query.new_empty(query.shape)


@operator
def spread(query: Tensor, key: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    """`dense_product` of both [tokens, heads, width] with one matrix of `CacheFormat.padded` rows."""
    return query.new_empty(*query.shape[:2], len(rotation)), key.new_empty(*key.shape[:2], len(rotation))


@operator
def pack_rows(
    query: Tensor, key: Tensor, value: Tensor, key_format: str | None, value_format: str | None,
    out_rows: Tensor, lines: Tensor | None,
) -> None:  # fmt: skip
    """Writes each token's rows of a `CacheFormat` to its line of `out_rows`, or without `lines` in order.

    A key's codes are steered, so that its queries q see less of its error e. Up to `STEERING_MOVES` times,
    one element moves to the code on the other side of its exact value: the one that most lowers
    Σ(q·e)² + c|e|². The caution c is `STEERING_CAUTION` times the columns' mean of Σq².
    """


@operator
def convolve(
    x: Tensor, taps: Tensor, spans: Tensor, step: int, most_queries: int,
    out_windows: Tensor | None, lines: Tensor | None,
) -> Tensor:  # fmt: skip
    """The SiLU of each channel's causal convolution, over `attention.Sequences` with `gated_delta.States`.

    The last tap weighs the token itself. Rows of no sequence get zeros.
    """
    return x.new_empty(x.shape)


@operator
def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, write: Tensor, forget: Tensor, log_rate: Tensor, bias: Tensor,
    spans: Tensor, step: int, most_queries: int, out_matrices: Tensor | None, lines: Tensor | None,
) -> Tensor:  # fmt: skip
    """For each token and value head in turn, with q and k scaled to length 1, over `convolve`'s sequences:

    S ← S·exp(-exp(log_rate)·softplus(forget + bias)), then S ← S + sigmoid(write)·(v - S·k)·kᵀ.
    The result is S·q over the root of a key's width.
    """
    return value.new_empty(value.shape)


@operator
def route(
    logits: Tensor, bias: Tensor | None, given: Tensor | None, top: int, sigmoid: bool, normalizes: bool,
    scale: float, groups: int, top_groups: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """From float32 logits, by `router.Routing`: the best experts, or the `given` ones, and their weights.

    A tie goes to the lower expert or group. The weights do not depend on the order of the choices.
    """
    return logits.new_empty(len(logits), top, dtype=torch.int64), logits.new_empty(len(logits), top)


@operator
def log_normalizer(logits: Tensor, inverse_temperature: Tensor) -> tuple[Tensor, Tensor]:
    """With z the scaled logits: each row's max z, and log Σ exp(z - max z) or NaN if max z is not finite."""
    return inverse_temperature.new_empty(len(logits)), inverse_temperature.new_empty(len(logits))


@operator
def logprob_gradient(
    grad: Tensor, logits: Tensor, tokens: Tensor, inverse_temperature: Tensor, normalizer: Tensor
) -> Tensor:
    """`normalizer` is the sum of `log_normalizer`'s two results."""
    return logits.new_empty(logits.shape)
