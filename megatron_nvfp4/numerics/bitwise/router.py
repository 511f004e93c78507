"""Chooses a token's experts, weighs them, and adds their results."""

from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.numerics import operators as expert_operators
from megatron_nvfp4.numerics.bitwise import operators
from megatron_nvfp4.numerics.bitwise.dense import linear


def route(hidden: Tensor, weight: Tensor, count: int, among_chosen: bool) -> tuple[Tensor, Tensor]:
    """The chosen experts and their probabilities, [tokens, count] each."""
    logits = router_logits(hidden, weight)
    chosen = top_experts(logits, count)
    return chosen, expert_probs(logits, chosen, among_chosen)


def router_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """Not rounded to BF16, where ties would be common."""
    return linear(hidden, weight, dtype=torch.float32)


def top_experts(logits: Tensor, count: int) -> Tensor:
    return operators.top_experts(logits.detach(), count)


def expert_probs(logits: Tensor, chosen: Tensor, among_chosen: bool) -> Tensor:
    """Without a gradient: the trainer takes that from Megatron's router."""
    return operators.expert_probs(logits.detach(), chosen, among_chosen)


def combine(results: Tensor, routing_map: Tensor) -> Tensor:
    """Adds as `routed_experts` does. `results` are sorted by expert, then by token.

    `routing_map` is [tokens, experts], with equally many choices for each token.
    """
    tokens = routing_map.T.flatten().nonzero_static(size=len(results))[:, 0] % len(routing_map)
    return _Combine.apply(results, tokens, tokens.argsort().view(len(routing_map), -1).int())


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return expert_operators.add_rows(results, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None
