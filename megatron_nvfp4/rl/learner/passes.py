"""Runs microbatches through Megatron's pipeline schedule and yields the response tokens' logprobs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_nvfp4.rl.learner.routing_replay import forget_routes, replayed
from megatron_nvfp4.trainer.head import Head
from megatron_nvfp4.trainer.quantize.weight_quantizer import fixed_weights
from megatron_nvfp4.trainer.ranks import current_device
from megatron_nvfp4.trainer.sequences import SequenceLayout, from_all_contexts
from megatron_nvfp4.trainer.sites import language_models


@dataclass
class MicroBatch:
    """`inputs`, `answering` and `places` are this context rank's part; all else is whole on every rank."""

    layout: SequenceLayout
    inputs: Tensor
    answering: Tensor
    """Marks the positions that predict a response token."""
    places: Tensor
    """Which of the targets those predict."""
    targets: Tensor
    lengths: list[int]
    """Of the responses."""
    # Flat tensors with an entry for each target. Those that a pass computes exist on the last stage only.
    per_token: dict[str, Tensor] = field(default_factory=dict)
    routes: Tensor | None = None

    @classmethod
    def of(cls, pairs: Sequence[tuple[list[int], list[int]]], packed: bool = False) -> "MicroBatch":
        layout = SequenceLayout.of([len(prompt) + len(response) - 1 for prompt, response in pairs], packed)
        seen = torch.tensor([token for prompt, response in pairs for token in prompt + response[:-1]])
        predicts = torch.tensor(
            [flag for prompt, response in pairs for flag in [0] * (len(prompt) - 1) + [1] * len(response)]
        )
        places = layout.arrange(predicts.cumsum(0) * predicts - 1, -1)
        targets = torch.tensor(
            [token for _, response in pairs for token in response], device=current_device()
        )
        lengths = [len(response) for _, response in pairs]
        return cls(layout, layout.arrange(seen, 0), places >= 0, places[places >= 0], targets, lengths)

    @property
    def counted(self) -> Tensor:
        """How many of this rank's tokens the loss is averaged over."""
        kept = self.per_token.get("kept")
        return (self.answering if kept is None else kept[self.places]).sum(dtype=torch.int)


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

            def loss(logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                total = token_losses(batch, logprobs).sum()
                return total, batch.counted, total.detach().clone()

            def finish(hidden_states: Tensor, **_: Any) -> Tensor:
                return self._logprobs(chunk, hidden_states, batch)

            with replayed(chunk, batch.routes if self.replays_routing else None):
                options = {"packed_seq_params": batch.layout.packing, "output_processor": finish}
                return chunk(batch.inputs, None, None, **options), loss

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

    def _logprobs(self, chunk: Any, hidden: Tensor, batch: MicroBatch) -> Tensor:
        head, count = Head(language_models(chunk)[0], self.vocab_size, self.temperature), len(batch.targets)
        logprobs, entropy = head.logprobs(hidden, batch.answering, batch.targets[batch.places])
        batch.per_token["entropy"] = from_all_contexts(entropy, batch.places, count)
        return from_all_contexts(logprobs, batch.places, count)
