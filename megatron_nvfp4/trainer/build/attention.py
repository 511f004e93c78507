"""Causal attention for machines without TransformerEngine: padded, packed, or split over context ranks."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from megatron_nvfp4.numerics.sdpa import attention_without_cudnn


class CausalAttention(nn.Module):
    """Unlike Megatron's local attention, this never stores a sequence-by-sequence matrix."""

    def __init__(self, config: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale, self.context_ranks = softmax_scale, config.context_parallel_size

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Any = None, **__: Any
    ) -> Tensor:
        """Each is [length, rows, heads, width]; packed ones have no rows."""
        if packed_seq_params is None:
            return self._sequences(query, key, value, [len(query)])
        edges = packed_seq_params.cu_seqlens_q_padded
        lengths = (packed_seq_params.cu_seqlens_q if edges is None else edges).diff() // self.context_ranks
        return self._sequences(query[:, None], key[:, None], value[:, None], lengths.tolist())[:, 0]

    def _sequences(self, query: Tensor, key: Tensor, value: Tensor, lengths: list[int]) -> Tensor:
        if self.context_ranks == 1:
            if len(lengths) == 1:
                return self._attend(query, key, value)
            parts = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
            return torch.cat([self._attend(*part) for part in parts])
        rank, outputs = parallel_state.get_context_parallel_rank(), []
        parts = zip(query.split(lengths), self._whole(key, lengths), self._whole(value, lengths), strict=True)
        for queries, keys, values in parts:
            for half, pieces in zip(queries.chunk(2), (rank + 1, 2 * self.context_ranks - rank), strict=True):
                outputs.append(self._attend(half, keys[: pieces * len(half)], values[: pieces * len(half)]))
        return torch.cat(outputs)

    def _whole(self, own: Tensor, lengths: list[int]) -> list[Tensor]:
        """Each sequence in order. Of its 2n pieces, rank r holds the r-th from either end."""
        group = parallel_state.get_context_parallel_group()
        shares = gather_from_sequence_parallel_region(own, group=group).unflatten(0, (self.context_ranks, -1))
        halves = (sequence.chunk(2, dim=1) for sequence in shares.split(lengths, dim=1))
        return [torch.cat([early, late.flip(0)]).flatten(0, 1) for early, late in halves]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are those of the last positions."""
        mask = None if len(query) == len(key) else causal_lower_right(len(query), len(key))
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        out = attention_without_cudnn(
            query, key, value, mask, is_causal=mask is None, scale=self.scale, enable_gqa=True
        )
        return out.permute(2, 0, 1, 3).flatten(2)
