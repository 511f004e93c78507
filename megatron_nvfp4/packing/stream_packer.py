"""Packs BF16 matrices that arrive one at a time, in any order, into the bytes that `export` writes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import groupby

import torch
from torch import Tensor

from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.packing.modelopt import ScaleGroup, field_name
from megatron_nvfp4.packing.pack import pack_joined
from megatron_nvfp4.packing.tensor_names import NamedTensor

# Matrices wait until there are enough for an efficient kernel.
_BATCH_BYTES = 256 * 2**20
# The same for those that need no copy to wait. The host's time goes with the number of batches.
_LASTING_BATCH_BYTES = 1024 * 2**20
# Past this, parts that wait for their partner go to the host: a sender may send every gate before any up.
_WAITING_BYTES = 1024 * 2**20

# Takes the name of a weight, its first expert, and each stored field's name and stack of experts.
type Sink = Callable[[str, int, dict[str, Tensor]], None]


class StreamPacker:
    def __init__(self, groups: Iterable[ScaleGroup], device: torch.device, sink: Sink) -> None:
        self.groups = {name: group for group in groups for name in group.shapes}
        """By the name of each of their weights. A group without a format is only gathered into batches."""
        self._device, self._sink = device, sink
        self._stream: torch.cuda.Stream | None = None
        self.clear()

    def clear(self) -> None:
        self._parts: dict[tuple[ScaleGroup, int], dict[str, Tensor]] = defaultdict(dict)
        self._added: set[tuple[ScaleGroup, int]] = set()
        self._added_bytes = 0

    def add(self, weight: NamedTensor, *, lasts_until_flush: bool) -> None:
        """Senders reuse their buffers, so whatever must wait for longer than it lasts is copied."""
        key, tensor = (self.groups[weight.template], weight.expert), weight.tensor
        if not lasts_until_flush:
            self._follow_stream()
            tensor = tensor.clone()
        self._parts[key][weight.template] = tensor
        self._added.add(key)
        self._added_bytes += tensor.nbytes
        if self._added_bytes >= (_LASTING_BATCH_BYTES if lasts_until_flush else _BATCH_BYTES):
            self.flush()

    def flush(self) -> None:
        """Hands every whole matrix to the sink."""
        self._follow_stream()
        added, self._added, self._added_bytes = self._added, set(), 0
        whole: dict[ScaleGroup, list[int]] = defaultdict(list)
        for group, expert in added:
            if len(self._parts[group, expert]) == len(group.shapes):
                whole[group].append(expert)
        for group in sorted(whole, key=lambda group: list(group.shapes)):
            for _, run in groupby(enumerate(sorted(whole[group])), lambda pair: pair[1] - pair[0]):
                self._pack(group, [expert for _, expert in run])
        waiting = sum(part.nbytes for parts in self._parts.values() for part in parts.values())
        device = self._device if waiting <= _WAITING_BYTES else "cpu"
        for key in added & self._parts.keys():
            self._parts[key] = {name: part.to(device, copy=True) for name, part in self._parts[key].items()}

    def _pack(self, group: ScaleGroup, experts: list[int]) -> None:
        matrices = [self._parts.pop((group, expert)) for expert in experts]
        pieces = [parts[name] for parts in matrices for name in group.shapes]
        pieces, row = [one if one.device == self._device else one.to(self._device) for one in pieces], 0
        if group.format:
            packed = pack_joined(pieces, len(group.shapes), group.format)
        else:
            packed = {"weight": torch.cat(pieces).unflatten(0, (len(experts), -1))}
        for name, (rows, _) in group.shapes.items():
            fields = {
                field_name(name, field): stack[:, row : row + rows] if stack.ndim > 1 else stack
                for field, stack in packed.items()
            }
            self._sink(name, experts[0], fields)
            row += rows

    def unpaired(self) -> list[tuple[str, str]]:
        """Each weight that waits for another, with that other."""
        return [
            (next(iter(parts)).replace(EXPERT, str(expert)), name.replace(EXPERT, str(expert)))
            for (group, expert), parts in self._parts.items()
            for name in group.shapes
            if name not in parts
        ]

    def _follow_stream(self) -> None:
        """NeMo-RL sends and loads each bucket on another CUDA stream than the last."""
        if self._device.type != "cuda" or (stream := torch.cuda.current_stream(self._device)) == self._stream:
            return
        if self._stream is not None:
            stream.wait_stream(self._stream)
        for parts in self._parts.values():
            for tensor in parts.values():
                if tensor.is_cuda:
                    tensor.record_stream(stream)
        self._stream = stream
