"""Finds every matrix's largest magnitude over all its shards, which decides its outer scale."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import torch
from torch import Tensor

from megatron_nvfp4.errors import Diverged
from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.numerics import operators
from megatron_nvfp4.sync.collectives import Ranks
from megatron_nvfp4.trainer.shards import Shard
from megatron_nvfp4.transfer.buckets import PackedWeight

_MATRICES_A_CALL = 1024


class AmaxTable:
    def __init__(self, shards: Sequence[Shard], blocks: Sequence[PackedWeight], ranks: Ranks) -> None:
        self._ranks, self._blocks = ranks, blocks
        self._held = {replace(shard.weight, experts=None): shard for shard in shards}
        self.device = shards[0].tensors[0].device
        self.amax = torch.zeros(blocks[-1].matrices.stop, dtype=torch.float32, device=self.device)
        # One kernel launch serves many matrices of one shape.
        alike: dict[tuple[object, ...], list[tuple[int, Tensor]]] = defaultdict(list)
        for block in blocks:
            if ranks.rank in block.owners:
                tensors = self.tensors(block)
                alike[block.shard_shape, tensors[0].dtype] += zip(block.matrices, tensors, strict=True)
        self._alike = [
            (torch.tensor([place for place, _ in batch], device=self.device), [tensor for _, tensor in batch])
            for pairs in alike.values()
            for batch in batched(pairs, _MATRICES_A_CALL)
        ]

    def tensors(self, block: PackedWeight) -> list[Tensor]:
        """This rank's parameters themselves: DDP moves their data into its own buffers."""
        shard = self._held[replace(block.weight, experts=None)]
        first = (block.weight.experts or [0])[0] - (shard.weight.experts or [0])[0]
        return shard.tensors[first : first + len(block.matrices)]

    def measure(self) -> None:
        """All ranks call this together. It is also where NaN and Inf are refused."""
        self._ranks.attempt(self._find_local_amaxes)
        # Magnitudes order like their bits, and there NaN is the largest; a float maximum may drop it.
        self._ranks.maximum(self.amax.view(torch.int32))
        if broken := (~self.amax.isfinite()).nonzero()[:1].tolist():
            block = next(block for block in self._blocks if broken[0][0] in block.matrices)
            expert = (block.weight.experts or [0])[block.matrices.index(broken[0][0])]
            raise Diverged(
                f"{' or '.join(block.parts).replace(EXPERT, str(expert))} holds NaN or Inf, so no weights "
                "were sent. Training has diverged: go back to a checkpoint."
            )

    def _find_local_amaxes(self) -> None:
        self.amax.zero_()
        for shard in self._held.values():
            shard.refresh()
        for places, tensors in self._alike:
            matrices = tensors if tensors[0].ndim == 2 else [tensor.view(1, -1) for tensor in tensors]
            self.amax.index_copy_(0, places, operators.matrix_amax(matrices).abs())
