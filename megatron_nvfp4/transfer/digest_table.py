"""Proves that an engine which quantizes a framework's BF16 update holds the trainer's bytes.

The trainer packs the tensors as they leave, under the plan that its model runs, and sends their digests after
them as one more tensor. So any transport carries the proof. Each row is a key and a digest: first the plan's,
then one for each quantized matrix. A row of zeros says nothing. Each byte travels as a BF16 number, since
some transports convert every tensor to that type, or do not align wider ones.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.packing.modelopt import model_tensors, scale_groups
from megatron_nvfp4.packing.stream_packer import StreamPacker
from megatron_nvfp4.packing.tensor_names import TensorNames
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.transfer.digest import Digests
from megatron_nvfp4.transfer.manifest import forward_numerics
from megatron_nvfp4.transfer.regions import as_bytes

TABLE_NAME = "megatron_nvfp4.digests"
PLAN_KEY = "the plan"


@cache
def key_of(name: str, expert: int = 0) -> int:
    return _hash([name, expert])


def plan_digest(plan: PrecisionPlan, shapes: ModelShapes) -> int:
    return _hash(forward_numerics(plan, shapes))


def read_table(table: Tensor) -> dict[int, int]:
    """Each key's digest."""
    return {key: digest for key, digest in table.to(torch.uint8).view(torch.int64).tolist() if key}


def digest_matrices(stacks: list[Tensor]) -> Tensor:
    """One digest for each expert, over all fields. Each stack has a field's bytes, as a region has them."""
    digests = Digests(len(stacks[0]), stacks[0].device)
    digests.add_all(
        (expert, data, (field, 0, 0))
        for field, stack in enumerate(stacks)
        for expert, data in enumerate(stack.split(1))
    )
    return digests.sums


class DigestTable:
    """The trainer's side."""

    def __init__(self, plan: PrecisionPlan, shapes: ModelShapes, device: torch.device) -> None:
        self._names = TensorNames(shapes, (name for name, _ in model_tensors(shapes)))
        self._packer, self._device = StreamPacker(scale_groups(plan, shapes), device, self._digest), device
        self._plan_row = key_of(PLAN_KEY), plan_digest(plan, shapes)
        self._keys: list[int] = []
        self._digests: list[Tensor] = []

    def watch(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Hands each on as it is."""
        for name, tensor in weights:
            for weight in self._names.read(name, tensor.detach()):
                if weight.template in self._packer.groups:
                    self._packer.add(weight, lasts_until_flush=False)
            yield name, tensor

    def take(self) -> tuple[str, Tensor]:
        """The tensor to send, about the matrices that were completed since the last call."""
        self._packer.flush()
        digests = torch.cat(self._digests).tolist() if self._digests else []
        rows = [self._plan_row, *zip(self._keys, digests, strict=True)]
        self._keys, self._digests = [], []
        return TABLE_NAME, torch.tensor(rows, device=self._device).view(torch.uint8).bfloat16()

    def _digest(self, name: str, first_expert: int, fields: dict[str, Tensor]) -> None:
        digests = digest_matrices([as_bytes(stack) for stack in fields.values()])
        self._keys += [key_of(name, first_expert + place) for place in range(len(digests))]
        self._digests.append(digests)


def _hash(content: object) -> int:
    return int.from_bytes(
        hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()[:8], signed=True
    )
