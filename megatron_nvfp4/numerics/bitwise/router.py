"""Chooses a token's experts, weighs them, and adds their results."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.numerics import operators as expert_operators
from megatron_nvfp4.numerics.bitwise import operators


@dataclass(frozen=True)
class Routing:
    top: int
    normalizes: bool
    """Whether the chosen experts' weights are made to add up to 1."""
    sigmoid: bool = False
    """Whether an expert's score is the sigmoid of its logit, or its share of a softmax."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """Experts come from the best groups. A group counts its best two sigmoids, or its best logit."""


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None = None, chosen: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The experts and their weights, [tokens, top] each, without a gradient.

    `bias` counts for the choice alone. `chosen` replays an earlier choice.
    """
    bias, chosen = None if bias is None else bias.detach().float(), None if chosen is None else chosen.long()
    return operators.route(
        logits.detach(), bias, chosen, routing.top, routing.sigmoid, routing.normalizes,
        routing.scale, routing.groups, routing.top_groups,
    )  # fmt: skip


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
