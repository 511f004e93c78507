"""Runs microbatches through Megatron's pipeline schedule and yields the response tokens' logprobs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from torch import Tensor

from megatron_nvfp4.numerics import token_logprobs
from megatron_nvfp4.rl.learner.routing_replay import forget_routes, replayed
from megatron_nvfp4.trainer.quantize.apply import is_bitwise
from megatron_nvfp4.trainer.quantize.weight_quantizer import fixed_weights
from megatron_nvfp4.trainer.ranks import current_device


@dataclass
class MicroBatch:
    """`inputs` is padded on the right; `answering` marks the positions that predict a response token."""

    inputs: Tensor
    answering: Tensor
    targets: Tensor
    # Flat tensors with an entry for each target. Those that a pass computes exist on the last stage only.
    per_token: dict[str, Tensor] = field(default_factory=dict)
    routes: Tensor | None = None

    @classmethod
    def of(cls, pairs: Sequence[tuple[list[int], list[int]]]) -> "MicroBatch":
        multiple = parallel_state.get_tensor_model_parallel_world_size()  # sequence parallelism splits it
        length = -(-max(len(prompt) + len(response) - 1 for prompt, response in pairs) // multiple) * multiple
        inputs = torch.zeros(len(pairs), length, dtype=torch.long)
        answering = torch.zeros(len(pairs), length, dtype=torch.bool)
        for row, (prompt, response) in enumerate(pairs):
            seen = prompt + response[:-1]
            inputs[row, : len(seen)] = torch.tensor(seen)
            answering[row, len(prompt) - 1 : len(seen)] = True
        targets = torch.tensor([token for _, response in pairs for token in response])
        device = current_device()
        return cls(inputs.to(device), answering.to(device), targets.to(device))


# Takes a microbatch and its logprobs, and gives a loss for each token.
TokenLosses = Callable[[MicroBatch, Tensor], Tensor]


@dataclass(frozen=True)
class Passes:
    chunks: list[Any]
    vocab_size: int
    temperature: float
    replays_routing: bool = True

    @torch.no_grad()
    def record_logprobs(self, updates: list[list[MicroBatch]], name: str) -> None:
        def record(batch: MicroBatch, logprobs: Tensor) -> Tensor:
            batch.per_token[name] = logprobs
            return logprobs

        with fixed_weights(self.chunks):
            for batches in updates:
                self._run(batches, record, forward_only=True)

    def forward_backward(self, batches: list[MicroBatch], token_losses: TokenLosses) -> list[Tensor]:
        """Leaves the gradient of the mean over all ranks' tokens. Returns the last stage's summed losses."""
        with fixed_weights(self.chunks):
            return self._run(batches, token_losses, forward_only=False)

    def _run(self, batches: list[MicroBatch], token_losses: TokenLosses, forward_only: bool) -> list[Tensor]:
        def step(remaining: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Callable]:
            batch = next(remaining)

            def loss(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                total = token_losses(batch, self._logprobs(logits, batch)).sum()
                return total, batch.answering.sum(dtype=torch.int), total.detach().clone()

            with replayed(chunk, batch.routes if self.replays_routing else None):
                return chunk(batch.inputs, None, None), loss

        losses = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=batches[0].inputs.shape[1],
            micro_batch_size=batches[0].inputs.shape[0],
            forward_only=forward_only,
        )
        if batches[0].routes is not None:
            forget_routes(self.chunks)
        return losses

    def _logprobs(self, logits: Tensor, batch: MicroBatch) -> Tensor:
        if is_bitwise(self.chunks):
            return token_logprobs(logits[batch.answering], batch.targets, self.temperature)
        logits = logits[batch.answering].float() / self.temperature
        first_column = parallel_state.get_tensor_model_parallel_rank() * logits.shape[1]
        if first_column + logits.shape[1] > self.vocab_size:  # the sampler has no padding to draw
            logits[:, self.vocab_size - first_column :] = -torch.inf
        return -vocab_parallel_cross_entropy(logits, batch.targets)
