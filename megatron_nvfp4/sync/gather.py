"""Quantizes each shard where it lives, and assembles the packed bytes into buckets on the root rank."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics import operators
from megatron_nvfp4.packing.modelopt import INPUT_SCALE, outer_scale, stored_fields
from megatron_nvfp4.packing.rows import megatron_rows
from megatron_nvfp4.sync.amax_table import AmaxTable
from megatron_nvfp4.sync.collectives import ROOT, Ranks
from megatron_nvfp4.trainer.shards import Shard
from megatron_nvfp4.transfer.buckets import Bucket, FilledBucket, PackedWeight, buffer_sizes

_ALIGNMENT = 16

# A shard's values in a stack; or its codes and its block scales, as bytes.
_Piece = Sequence[Tensor]


class Packer:
    def __init__(self, amax_table: AmaxTable, buckets: Sequence[Bucket], ranks: Ranks, budget: int) -> None:
        self._ranks, self._buckets = ranks, buckets
        self._device, self._amax = amax_table.device, amax_table.amax
        blocks = [block for bucket in buckets for block in bucket.blocks]
        self._owned = {block: amax_table.tensors(block) for block in blocks if ranks.rank in block.owners}
        ceilings = [getattr(block.format, "ceiling", 1) for block in blocks for _ in block.matrices]
        self._ceilings = torch.tensor(ceilings, dtype=torch.float32, device=self._device)

        sizes = buffer_sizes(buckets, budget)
        self.buffers = len(sizes)
        self.filled: list[FilledBucket] = []
        if ranks.receiving:
            ring = [self._empty(size) for size in sizes]
            self.filled = [
                FilledBucket(bucket, ring[index % len(ring)], self._amax)
                for index, bucket in enumerate(buckets)
            ]
        sizes = [sum(self._message_sizes(bucket).values()) for bucket in buckets]
        self._staging = self._empty(max(sizes))

    def prefill(self) -> None:
        """Once the amaxes are known: fills every buffer once."""
        self._outer = outer_scale(self._amax, self._ceilings)
        for index in range(self.buffers):
            self.fill(index)

    def fill(self, index: int) -> None:
        """All ranks call this together, once the bucket's buffer is free."""
        messages, pieces = self._staging_for(self._buckets[index])
        if self._ranks.rank == ROOT:
            # First the others' shards, so that nothing of ours waits in memory meanwhile.
            self._ranks.settle()
            self._ranks.collect(messages)
            self._ranks.attempt(lambda: self._assemble(self.filled[index], pieces))
        else:
            self._ranks.attempt(lambda: self._post(pieces))
            self._ranks.collect(messages)
            self._ranks.settle()
        if self._ranks.receiving:
            self._ranks.share(self.filled[index].data)

    def _post(self, pieces: dict[tuple[PackedWeight, int], _Piece]) -> None:
        for (block, _), piece in pieces.items():
            self._pack_into(block, piece)

    def _assemble(self, filled: FilledBucket, pieces: dict[tuple[PackedWeight, int], _Piece]) -> None:
        for block in filled.bucket.blocks:
            targets = [filled.stacks[block, "weight"]]
            if block.format is not None:
                targets = [
                    stack.view(torch.uint8) for stack in (*targets, filled.stacks[block, "weight_scale"])
                ]
            reordered = megatron_rows(block.order, 1, self._device) is not None
            if block.owners == (ROOT,) and not reordered and block.shard_shape[0] == targets[0].shape[1]:
                self._pack_into(block, targets)
            else:
                shards = [
                    self._packed(block) if rank == ROOT else pieces[block, rank] for rank in block.owners
                ]
                layout = Shard(block.weight, [], [], block.shard_dim, None, block.order)
                for target, *parts in zip(targets, *shards, strict=True):
                    target.copy_(layout.join(parts)[:, : target.shape[1]])  # without vocabulary padding
            if block.format and block.format.has_outer_scale:
                outer = self._outer[block.matrices.start : block.matrices.stop, None]
                filled.stacks[block, "weight_scale_2"].copy_(outer)
                filled.stacks[block, "input_scale"].fill_(INPUT_SCALE)

    def _packed(self, block: PackedWeight) -> _Piece:
        tensors = self._owned[block]
        if block.format is None:
            return [tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)]
        return operators.quantize_matrices(tensors, *self._quantizer_settings(block, block.format))

    def _pack_into(self, block: PackedWeight, targets: _Piece) -> None:
        if block.format is None and len(block.matrices) > 1:
            torch.stack(self._owned[block], out=targets[0])
        elif block.format is not None and not any(target.data_ptr() % _ALIGNMENT for target in targets):
            settings = self._quantizer_settings(block, block.format)
            operators.quantize_matrices_into(self._owned[block], *settings, *targets)
        else:
            for target, packed in zip(targets, self._packed(block), strict=True):
                target.copy_(packed)

    def _quantizer_settings(self, block: PackedWeight, fmt: Format) -> tuple[Tensor | None, str]:
        amax = self._amax[block.matrices.start : block.matrices.stop] if fmt.has_outer_scale else None
        return amax, operators.format_key(fmt)

    def _senders(self, bucket: Bucket) -> list[tuple[int, PackedWeight]]:
        """The shards of a bucket that pass through this rank's mail, by sender."""
        here = self._ranks.rank
        pairs = ((rank, block) for block in bucket.blocks for rank in block.owners if rank != ROOT)
        return sorted((pair for pair in pairs if here in (ROOT, pair[0])), key=lambda pair: pair[0])

    def _message_sizes(self, bucket: Bucket) -> dict[int, int]:
        sizes: dict[int, int] = defaultdict(int)
        for rank, block in self._senders(bucket):
            sizes[rank] += sum(
                _padded(shape.numel() * dtype.itemsize) for dtype, shape in _piece_shapes(block)
            )
        return sizes

    def _staging_for(
        self, bucket: Bucket
    ) -> tuple[dict[int, Tensor], dict[tuple[PackedWeight, int], _Piece]]:
        """One flat message for each sender, and the shards within them."""
        sizes, start = self._message_sizes(bucket), 0
        pieces: dict[tuple[PackedWeight, int], Any] = {}
        for rank, block in self._senders(bucket):
            pieces[block, rank] = []
            for dtype, shape in _piece_shapes(block):
                size = shape.numel() * dtype.itemsize
                pieces[block, rank].append(self._staging[start : start + size].view(dtype).view(shape))
                start += _padded(size)
        messages = self._staging[:start].split(list(sizes.values())) if sizes else ()
        return dict(zip(sizes, messages, strict=True)), pieces

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)


def _piece_shapes(block: PackedWeight) -> list[tuple[torch.dtype, torch.Size]]:
    dtype = block.fields["weight"].dtype if block.format is None else torch.uint8
    fields = stored_fields(block.shard_shape, block.format).values()
    return [(dtype, torch.Size((len(block.matrices), *stored.shape))) for stored in fields if stored.shape]


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
