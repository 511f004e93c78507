"""Tensor parallelism with one GPU's bits. Ranks exchange operands, so no sum of the forward is split."""

from typing import Any

from megatron.core import tensor_parallel as tp
from megatron.core.tensor_parallel.mappings import all_to_all_hp2sp
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.numerics.bitwise.logprobs import token_logprobs
from megatron_nvfp4.numerics.linear import linear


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
