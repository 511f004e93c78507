"""The signatures of bitwise mode's operators, in the manner of `numerics.operators`."""

import torch
from torch import Tensor

from megatron_nvfp4.numerics.operators import operator


@operator
def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x·Wᵀ + bias in float32, rounded once to `dtype`."""
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)


@operator
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.new_empty(x.shape)


@operator
def rotate(x: Tensor, table: Tensor, positions: Tensor, backwards: bool) -> Tensor:
    """Turns [tokens, heads, width]. A line of `table` holds cosines, then sines. Each product is rounded."""
    return x.new_empty(x.shape)


@operator
def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, slots: Tensor | None,
    step: int, most_queries: int, scale: float,
) -> Tensor:  # fmt: skip
    """Causal attention over `attention.Sequences`. Queries of no sequence get zeros."""
    return query.new_empty(query.shape)


@operator
def top_experts(logits: Tensor, count: int) -> Tensor:
    """Each row's largest float32 logits, from the largest down. A tie goes to the lower expert."""
    return logits.new_empty(logits.shape[0], count, dtype=torch.int64)


@operator
def expert_probs(logits: Tensor, chosen: Tensor, among_chosen: bool) -> Tensor:
    """The chosen experts' shares of a softmax over all experts, or over them alone, in any order."""
    return logits.new_empty(chosen.shape)


@operator
def log_normalizer(logits: Tensor, coldness: Tensor) -> tuple[Tensor, Tensor]:
    """For z = logits·coldness, each row's max z, and log Σ exp(z - max z) or NaN if max z is not finite."""
    return coldness.new_empty(coldness.shape), coldness.new_empty(coldness.shape)


@operator
def logprob_gradient(
    grad: Tensor, logits: Tensor, tokens: Tensor, coldness: Tensor, normalizer: Tensor
) -> Tensor:
    """`normalizer` is the sum of `log_normalizer`'s two results."""
    return logits.new_empty(logits.shape)
