"""A sampler in the trainer's own process, one on every rank."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.engines.probe import LogprobCheck
from megatron_nvfp4.models.weight_names import WeightId
from megatron_nvfp4.numerics import QuantizedTensor
from megatron_nvfp4.transfer.buckets import FilledBucket
from megatron_nvfp4.transfer.manifest import Manifest


class Receiver(Protocol):
    def load(self, weight: WeightId, value: Tensor | QuantizedTensor) -> None:
        """Copies in a stack of weights in canonical form: one, or one for each of `weight.experts`."""

    def publish(self, version: int | None) -> None:
        """None: refuse to sample."""


class InProcessEngine(Engine):
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def senders(self, index: int, engines: int, ranks: int) -> Sequence[int]:
        return range(ranks)

    def connect(self, manifest: Manifest) -> str:
        return "direct"

    def begin(self) -> None:
        self._receiver.publish(None)

    def send(self, filled: FilledBucket) -> None:
        for block in filled.bucket.blocks:
            value: Tensor | QuantizedTensor = filled.stacks[block, "weight"]
            if block.format is not None:
                codes, scales = (
                    filled.stacks[block, field].view(torch.uint8) for field in ("weight", "weight_scale")
                )
                amax = filled.amax[block.matrices.start : block.matrices.stop]
                value = QuantizedTensor(
                    codes, scales, amax if block.format.has_outer_scale else None, block.format
                )
            self._receiver.load(block.weight, value)

    def finish(self, probe: LogprobCheck | None) -> None:
        """A copy within the process has no way to fail silently."""

    def publish(self, version: int) -> None:
        self._receiver.publish(version)

    def halt(self) -> None:
        self._receiver.publish(None)

    def close(self) -> None:
        """The sampler is its owner's to free."""
