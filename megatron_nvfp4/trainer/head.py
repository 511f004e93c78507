"""Logprobs from a model's last hidden states, with a fixed number of logits in memory at any length.

The forward takes some tokens at a time through the model's own output layer. The backward computes the logits
again, some words of the vocabulary at a time, so that each row of the weight's gradient is one product.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, vocab_parallel_cross_entropy
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_nvfp4.models.memory import LOGITS_AT_ONCE
from megatron_nvfp4.trainer.bitwise.tensor_parallel import split_logprobs
from megatron_nvfp4.trainer.quantize.apply import is_bitwise


@dataclass(frozen=True)
class Head:
    """`vocab_size` leaves out the rows that only pad the output layer: no sampler can draw them."""

    model: Any
    vocab_size: int
    temperature: float

    def logprobs(self, hidden: Tensor, chosen: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's logprob, and the entropy there. `chosen`, [rows, length], marks their places."""
        model = self.model
        if model.config.sequence_parallel:  # its backward adds up the ranks' parts of the gradient
            hidden = gather_from_sequence_parallel_region(hidden, group=model.tp_group)
        tied = model.share_embeddings_and_output_weights
        weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
        return _Logprobs.apply(hidden.transpose(0, 1)[chosen], weight, targets, self)

    def first_word(self, weight: Tensor) -> int:
        return self.model.tp_group.rank() * len(weight)

    def words(self, weight: Tensor) -> int:
        """How many of this rank's rows are words."""
        return min(len(weight), self.vocab_size - self.first_word(weight))

    def score(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """[3, tokens]: the logprob, the entropy, and the log of the softmax's denominator."""
        with _whole_sequences(self.model.output_layer):
            logits = self.model.output_layer(hidden[:, None], weight=weight)[0][:, 0]
        exact = None
        if is_bitwise(self.model):
            exact = split_logprobs(logits, targets, self.temperature, self.model.tp_group, self.vocab_size)
        logits, words = logits.float().div_(self.temperature), self.words(weight)
        logits[:, words:] = -torch.inf
        if (ranks := self.model.tp_group.size()) == 1:
            logprobs = logits.log_softmax(1).gather(1, targets[:, None])[:, 0] if exact is None else exact
            # The logprob already holds the normalizer, which saves several passes over the logits.
            normalizer = logits.gather(1, targets[:, None])[:, 0] - logprobs
            mean = _mean_logit(logits[:, :words], normalizer)
        else:
            normalizer = logits.logsumexp(1)
            parts = [logits.new_empty(2, len(logits)) for _ in range(ranks)]
            own = torch.stack([normalizer, _mean_logit(logits[:, :words], normalizer)])
            dist.all_gather(parts, own, group=self.model.tp_group)
            normalizers, means = torch.stack(parts).unbind(1)
            normalizer, mean = normalizers.logsumexp(0), (normalizers.softmax(0) * means).sum(0)
            logprobs = -vocab_parallel_cross_entropy(logits, targets) if exact is None else exact
        return torch.stack([logprobs, normalizer - mean, normalizer])


def _mean_logit(logits: Tensor, normalizer: Tensor) -> Tensor:
    return (logits - normalizer[:, None]).exp_().mul_(logits).sum(1)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, ...]:
        tokens = max(1, LOGITS_AT_ONCE // len(weight))
        pieces = zip(hidden.split(tokens), targets.split(tokens), strict=True)
        scores = torch.cat([head.score(rows, weight, wanted) for rows, wanted in pieces], 1)
        ctx.save_for_backward(hidden, weight, targets, scores)
        ctx.head, entropy = head, scores[1].clone()
        ctx.mark_non_differentiable(entropy)
        return scores[0].clone(), entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets, (logprobs, _, normalizer) = ctx.saved_tensors
        head: Head = ctx.head
        divisor = getattr(head.model, "logit_divisor", 1)
        grad = (grad / (head.temperature * divisor))[:, None]
        # From the forward's own value, since 1 - p of a sure token would be all rounding.
        at_target = (grad * -logprobs.expm1()[:, None]).to(hidden.dtype)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        width, words = 64 * max(1, LOGITS_AT_ONCE // (64 * len(hidden) + 1)), head.words(weight)
        for start in range(0, words, width):
            rows = weight[start : min(start + width, words)]
            block = hidden @ rows.T
            block = (block if divisor == 1 else block.div_(divisor)).float().div_(head.temperature)
            block = block.sub_(normalizer[:, None]).exp_().mul_(-grad).to(hidden.dtype)
            column = (targets - head.first_word(weight) - start)[:, None]
            inside = column.clamp(0, len(rows) - 1)
            block.scatter_(1, inside, at_target.where(column == inside, block.gather(1, inside)))
            hidden_grad += block @ rows
            if weight_grad is not None:
                weight_grad[start : start + len(rows)] = block.T @ hidden
        return hidden_grad.to(hidden.dtype), weight_grad, None, None


@contextmanager
def _whole_sequences(output_layer: Any) -> Iterator[None]:
    """The tokens are gathered already. Megatron's inference turns the layer's own gather off like this."""
    gathers, output_layer.sequence_parallel = output_layer.sequence_parallel, False
    try:
        yield
    finally:
        output_layer.sequence_parallel = gathers
