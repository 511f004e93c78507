"""Where the tokens of several sequences lie in a model's input: in padded rows, or packed into one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from megatron.core import parallel_state
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.trainer.ranks import current_device


@dataclass(frozen=True)
class SequenceLayout:
    places: Tensor
    """[rows, length] of this rank: each position's index among the sequences' tokens, or -1 for padding."""
    packing: PackedSeqParams | None

    @classmethod
    def of(cls, lengths: Sequence[int], packed: bool) -> "SequenceLayout":
        """Context parallelism always packs. Padding follows a sequence's tokens, so it changes none."""
        tensor = parallel_state.get_tensor_model_parallel_world_size()  # sequence parallelism splits the rows
        context = parallel_state.get_context_parallel_world_size()
        sequences = torch.arange(sum(lengths)).split(list(lengths))
        # TransformerEngine has cuDNN plan anew for each padded shape, but reuses its plans for packed ones.
        if not packed and context == 1 and not (HAVE_TE and torch.cuda.is_available()):
            width = max(lengths) + -max(lengths) % tensor
            rows = [pad(tokens, (0, width - len(tokens)), value=-1) for tokens in sequences]
            return cls(torch.stack(rows).to(current_device()), None)
        padding = [-length % (2 * context * tensor) if context > 1 else 0 for length in lengths]
        padding[-1] += -(sum(lengths) + sum(padding)) % tensor
        rows = [pad(tokens, (0, extra), value=-1) for tokens, extra in zip(sequences, padding, strict=True)]
        edges = torch.tensor([0, *accumulate(map(len, rows))], dtype=torch.int32, device=current_device())
        longest = max(map(len, rows))
        packing = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=edges,
            cu_seqlens_kv=edges,
            cu_seqlens_q_padded=edges,
            cu_seqlens_kv_padded=edges,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        )
        if context > 1:  # Megatron gives a rank an early and a late piece, so that all attend to as much
            rank = parallel_state.get_context_parallel_rank()
            rows = [row.view(2 * context, -1)[[rank, -1 - rank]].flatten() for row in rows]
        return cls(torch.cat(rows)[None].to(current_device()), packing)

    def arrange(self, values: Tensor, filler: Tensor | int) -> Tensor:
        """[rows, length, ...], from an entry for each token of the sequences."""
        last = torch.as_tensor(filler, dtype=values.dtype).expand(1, *values.shape[1:])
        return torch.cat([values, last]).to(self.places.device)[self.places]


def from_all_contexts(own: Tensor, places: Tensor, count: int) -> Tensor:
    """Joins the context ranks' values into `count` entries. A rank's gradient reaches only its own."""
    joined = own.new_zeros(count).index_copy(0, places, own)
    if parallel_state.get_context_parallel_world_size() == 1:
        return joined
    everyone = joined.detach().clone()
    torch.distributed.all_reduce(everyone, group=parallel_state.get_context_parallel_group())
    return everyone.index_copy(0, places, own)
