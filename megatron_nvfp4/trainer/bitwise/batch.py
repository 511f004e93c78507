"""Megatron's padded or packed input, as `decoder` describes a batch."""

from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_nvfp4.decoder.attention import Batch
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.bitwise.attention import WholeSequences


def batch_of(length: int, count: int, packed: Any, context: Any, device: torch.device) -> Batch:
    """This rank's input is [length, count, ...], and `context` is its context-parallel group."""
    context = getattr(packed, "cp_group", None) or context
    ranks = context.size()
    lengths: tuple[int, ...] = (length * ranks,)
    if packed is not None and packed.qkv_format == "thd":
        # Padding counts as part of the sequence before it, or at the very end as one of its own.
        starts = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
        lengths = tuple(end - start for start, end in pairwise(sorted({0, *starts.tolist(), *lengths})))
    if sum(lengths) != length * ranks or (ranks > 1 and any(size % (2 * ranks) for size in lengths)):
        raise InputError(
            f"Sequences of {lengths} tokens do not fit {ranks} context-parallel ranks with {length} each. "
            "Pad each sequence to a multiple of twice the ranks, and give the padded lengths."
        )
    return _batch(WholeSequences(lengths, count, context.rank(), ranks), context, device)


def whole_batch(lengths: list[int], count: int, device: torch.device) -> Batch:
    """For a layer in which a rank has all tokens of its sequences."""
    return _batch(WholeSequences(tuple(filter(None, lengths)), count), None, device)


def refuse_extra_inputs(*inputs: object) -> None:
    if any(one is not None for one in inputs):
        raise InputError("Bitwise mode covers neither an attention bias nor Megatron's own KV cache.")


@lru_cache(maxsize=4)  # every layer asks for the same
@torch.inference_mode(False)  # a later pass with gradients may ask too
def _batch(whole: WholeSequences, context: Any, device: torch.device) -> Batch:
    batch = Batch(whole.positions().to(device), max(whole.lengths), whole.sequences(device), _own)
    if whole.ranks == 1:
        return batch
    places = torch.cat([replace(whole, rank=rank).places() for rank in range(whole.ranks)])
    return replace(batch, cache=partial(_from_all_contexts, context, places.argsort().to(device)))


def _own(_: int, /, *new: Tensor) -> tuple[Tensor, ...]:
    return new


def _from_all_contexts(context: Any, order: Tensor, _: int, /, *new: Tensor) -> tuple[Tensor, ...]:
    return tuple(gather_from_sequence_parallel_region(x, group=context).index_select(0, order) for x in new)
