"""Regions of tensors, whole or as changes, in one run of bytes that describes and checks itself.

A message is rows of 256 bytes. The first begins with three 64-bit numbers: the format's version, the length
of the header, and the digest of the other rows. The header follows: a JSON list with each item's region and,
for changes, the lengths of their four parts. Then come the items' bytes, each padded to a multiple of 8.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.transfer.delta import CHANGE_TYPES, Delta, IndexedDelta
from megatron_nvfp4.transfer.digest import Digests
from megatron_nvfp4.transfer.regions import ORIGIN, Region

MESSAGE_VERSION = 1
_ROW, _ALIGNMENT = 256, 8


class RegionUpdate(NamedTuple):
    region: Region
    content: Tensor | Delta | IndexedDelta


def encode(items: Sequence[RegionUpdate], device: torch.device) -> Tensor:
    described = [
        (region, None if isinstance(content, Tensor) else [part.numel() for part in content])
        for region, content in items
    ]
    header = bytearray(json.dumps(described, separators=(",", ":")).encode())
    parts = [torch.frombuffer(header, dtype=torch.uint8).to(device)]
    for _, content in items:
        parts += [content] if isinstance(content, Tensor) else [part for part in content if part.nbytes]
    zeros = torch.zeros(_ROW, dtype=torch.uint8, device=device)
    joined, paddings = [zeros], [zeros[:size] for size in range(_ALIGNMENT)]
    for part in parts:
        flat = part if part.ndim == 1 else part.view(-1)
        joined.append(flat if flat.dtype == torch.uint8 else flat.view(torch.uint8))
        if padding := -part.nbytes % _ALIGNMENT:
            joined.append(paddings[padding])
    message = torch.cat([*joined, zeros[: -sum(part.nbytes for part in joined) % _ROW]])
    preamble = torch.tensor([MESSAGE_VERSION, len(header), _digest(message)], dtype=torch.uint64)
    message[: preamble.nbytes] = preamble.view(torch.uint8)
    return message


def decode(message: Tensor) -> list[RegionUpdate]:
    """The items are views of the message. Damage is found here, before any index is trusted."""
    if len(message) <= _ROW or len(message) % _ROW:
        raise RunError("A message of weights was cut short on its way.")
    version, header_size, digest = message[:24].cpu().view(torch.uint64).tolist()
    if version != MESSAGE_VERSION:
        raise RunError(
            f"A message of weights has format {version}, and this side reads {MESSAGE_VERSION}. Install the "
            "same release of megatron_nvfp4 for the trainer and the engine."
        )
    if digest != _digest(message):
        raise RunError("A message of weights was damaged on its way.")
    offset = _ROW

    def take(count: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        nonlocal offset
        part = message[offset : offset + count * dtype.itemsize].view(dtype)
        offset += part.nbytes + -part.nbytes % _ALIGNMENT
        return part

    items = []
    for described, counts in json.loads(take(header_size).cpu().numpy().tobytes()):
        region = Region.from_json(described)
        whole = counts is None
        content = take(region.nbytes).view(region.shape) if whole else Delta(*map(take, counts, CHANGE_TYPES))
        items.append(RegionUpdate(region, content))
    return items


def _digest(message: Tensor) -> int:
    digests = Digests(1, message.device)
    digests.add(0, message[_ROW:].view(1, -1, _ROW), ORIGIN)
    return digests.read()[0]
