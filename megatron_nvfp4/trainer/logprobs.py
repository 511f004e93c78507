"""The trainer's logprobs of fixed random tokens, which an engine's are compared with after an update."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_nvfp4.trainer.quantize.weight_quantizer import fixed_weights
from megatron_nvfp4.trainer.sites import Model, chunks_of, language_models

_SEQUENCES = 4
_LENGTH = 64


def measure_probe(model: Model, vocab_size: int) -> tuple[list[list[int]], list[list[float]]] | None:
    """One forward pass over fixed random tokens, by all ranks together. The last stage has the result:
    the sequences, and the logprob of each token but a sequence's first.
    """
    chunks, first = chunks_of(model), language_models(model)[0]
    context = first.pg_collection.cp
    multiple = first.config.tensor_model_parallel_size * (2 * context.size() if context.size() > 1 else 1)
    length = -(-_LENGTH // multiple) * multiple
    tokens = torch.randint(vocab_size, (_SEQUENCES, length + 1), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(next(first.parameters()).device)
    own = torch.arange(length, device=tokens.device)
    if context.size() > 1:  # an early and a late piece, as Megatron splits a sequence
        own = own.view(2 * context.size(), -1)[[context.rank(), -1 - context.rank()]].flatten()
    inputs, labels, positions = tokens[:, own], tokens[:, own + 1], own.expand(_SEQUENCES, -1)

    def logprobs(losses: Tensor, **_: Any) -> list[list[float]]:
        whole = losses.new_zeros(_SEQUENCES, length).index_copy(1, own, -losses.detach())
        dist.all_reduce(whole, group=context)
        return whole.tolist()

    def step(_: Iterator, chunk: Any) -> tuple[Tensor, Callable]:
        return chunk(inputs, positions, None, labels=labels), logprobs

    training = [module for chunk in chunks for module in chunk.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with fixed_weights(model):
            results = get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=[iter(()) for _ in chunks],
                model=chunks,
                # The interleaved schedule needs a full round of them.
                num_microbatches=first.config.microbatch_group_size_per_vp_stage if len(chunks) > 1 else 1,
                seq_length=length,
                micro_batch_size=_SEQUENCES,
                forward_only=True,
                collect_non_loss_data=True,
            )
    finally:
        for module in training:
            module.training = True
    return (tokens.tolist(), results[0]) if results else None
