"""Tensor parallelism with one GPU's bits. Ranks exchange operands, so no sum of the forward is split."""

from typing import Any

import torch
from megatron.core import tensor_parallel as tp
from megatron.core.tensor_parallel.mappings import all_to_all_hp2sp
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.numerics.bitwise.logprobs import token_logprobs
from megatron_nvfp4.numerics.linear import grouped_linear, linear
from megatron_nvfp4.numerics.quantizer import quantize_experts
from megatron_nvfp4.trainer.quantize.weight_quantizer import amax_over
from megatron_nvfp4.trainer.sites import weights_of


class WholeRows:
    """For a row-parallel linear, Megatron's or TE's. A rank multiplies its own tokens by the whole weight."""

    def forward(self: Any, x: Tensor) -> tuple[Tensor, None]:
        x = all_columns(x, self.bitwise_group, self.sequence_parallel)
        if self.sequence_parallel:
            weight = tp.all_gather_last_dim_from_tensor_parallel_region(self.weight, self.bitwise_group)
        else:  # all ranks have all tokens, and so the same gradient
            weight = tp.gather_from_tensor_model_parallel_region(self.weight, self.bitwise_group)
        return dense.linear(x, weight) if self.numerics.weights is None else linear(
            x, weight, self.numerics
        ), None


class WholeExpertRows:
    """For the experts' second linear, grouped or single. A rank computes some outputs from all inputs.

    Its other outputs are zeros, so the sum that Megatron's dispatcher takes over the ranks does not round.
    """

    def forward(self: Any, x: Tensor, counts: Tensor | None = None) -> tuple[Tensor, None]:
        group, shards, fmt = self.bitwise_group, torch.stack([*weights_of(self)], 1), self.numerics.weights
        x = tp.all_gather_last_dim_from_tensor_parallel_region(x, group)
        own = all_to_all_hp2sp(shards, group).unflatten(0, (-1, shards.shape[1]))
        weights = own.transpose(0, 1).contiguous().unbind()
        packed = None if fmt is None else quantize_experts(weights, fmt, amax_over(group))
        counts = torch.full((1,), len(x), device=x.device) if counts is None else counts
        out, before = (
            grouped_linear(x, weights, counts, self.numerics, packed=packed),
            group.rank() * len(own),
        )
        return pad(out, (before, len(shards) - before - len(own))), None


def all_tokens(x: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    """What a column-parallel linear does with its input."""
    enter = (
        tp.gather_from_sequence_parallel_region
        if sequence_parallel
        else tp.copy_to_tensor_model_parallel_region
    )
    return enter(x, group=group)


def all_columns(x: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    """From a column-parallel linear's result to what a rank with the whole weight would have."""
    if sequence_parallel:
        return all_to_all_hp2sp(x, group).unflatten(0, (-1, *x.shape[1:-1]))
    return tp.gather_from_tensor_model_parallel_region(x, group)


def split_logprobs(
    logits: Tensor, tokens: Tensor, temperature: float, group: Any, words: int | None = None
) -> Tensor:
    """`token_logprobs`, where each rank has a part of the vocabulary. Columns past `words` only pad it."""
    if group.size() == 1:
        return token_logprobs(logits[..., :words], tokens, temperature)
    extra = -tokens.numel() % group.size()
    rows = all_to_all_hp2sp(pad(logits.flatten(0, -2), (0, 0, 0, extra)), group)[:, :words]
    own = token_logprobs(
        rows, pad(tokens.flatten(), (0, extra)).chunk(group.size())[group.rank()], temperature
    )
    whole = tp.gather_from_sequence_parallel_region(own, tensor_parallel_output_grad=False, group=group)
    return whole[: tokens.numel()].view(tokens.shape)
