"""Checks an update of a server without the plugin by the SHA-256 that it reports for each parameter."""

import hashlib
from collections import Counter, defaultdict
from typing import Any

import torch

from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.errors import RunError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.transfer.buckets import FilledBucket, PackedWeight
from megatron_nvfp4.transfer.digest import Digests
from megatron_nvfp4.transfer.manifest import Manifest
from megatron_nvfp4.transfer.regions import as_bytes

_VOCABULARY_MULTIPLE = 64
# A server hashes all its weights on one core, while paused. One that skips a parameter does so every time.
_FIRST_UPDATES, _UPDATES_BETWEEN = 4, 32


def checksums_reproducible(settings: dict[str, Any]) -> bool:
    """GPU kernels repack their weights, and several ranks each hash a part."""
    return settings["device"] == "cpu" and settings["tp_size"] * settings["pp_size"] == 1


class Checksums:
    """The SHA-256 of each of the server's fused parameters, from the bytes as they are sent."""

    def __init__(self, manifest: Manifest) -> None:
        self._slots = slot_prefixes(manifest.shapes)
        self._sums: dict[str, Any] = defaultdict(hashlib.sha256)

    def add(self, filled: FilledBucket) -> None:
        data = filled.data.cpu()
        for block in filled.bucket.blocks:  # in the order of their experts
            for field, stored in block.fields.items():
                digest = self._sums[slot_of(self._slots, block, field)]
                digest.update(data[filled.bucket.spans[block, field]].numpy())
                if block.weight.role in ("embedding", "head"):
                    _, rows, columns = stored.shape
                    digest.update(bytes(-rows % _VOCABULARY_MULTIPLE * columns * torch.bfloat16.itemsize))

    def verify(self, server: Server) -> None:
        expected = {name: digest.hexdigest() for name, digest in self._sums.items()}
        self._sums.clear()
        for rank in read_checksums(server):
            # MXFP8's block scales have another name there.
            found = {name.removesuffix("_inv"): digest for name, digest in rank.items()}
            if wrong := [name for name in expected if found.get(name) != expected[name]]:
                raise RunError(
                    f"{server.name} does not hold the bytes that were sent: {len(wrong)} of {len(expected)} "
                    f"checksums differ, first {wrong[0]}. Update again. If the server repacks or splits its "
                    "weights, or is not in BF16, use the probe check."
                )


class ChangedChecksums:
    """For a server that repacks or splits its weights: new bytes must at least give a new checksum."""

    def __init__(self, manifest: Manifest, earlier: object) -> None:
        """What an `earlier` connection knew is kept, or a retry would pass where the update had failed."""
        self._slots = slot_prefixes(manifest.shapes)
        self._sending: Counter[str] = Counter()
        self._sent: dict[str, int] = {}
        self._held: list[dict[str, str]] = []
        self._updates = self._proved = 0
        if isinstance(earlier, ChangedChecksums):
            self._sent, self._held = earlier._sent, earlier._held

    def add(self, filled: FilledBucket) -> None:
        digests = Digests(len(filled.stacks), filled.data.device)
        for place, ((block, _), stack) in enumerate(filled.stacks.items()):
            digests.add(place, as_bytes(stack), (block.matrices.start, 0, 0))
        for (block, field), digest in zip(filled.stacks, digests.read(), strict=True):
            self._sending[slot_of(self._slots, block, field)] += digest

    def verify(self, server: Server) -> None:
        sent, self._sending = self._sending, Counter()
        self._updates += 1
        if self._proved >= _FIRST_UPDATES and self._updates % _UPDATES_BETWEEN:
            return
        held = [
            {name.removesuffix("_inv"): checksum for name, checksum in rank.items()}
            for rank in read_checksums(server)
        ]
        changed = [name for name, digest in self._sent.items() if digest != sent[name]]
        present = [name for name in changed if any(name in rank for rank in held)]
        stale = [
            name
            for name in present
            if [rank.get(name) for rank in held] == [rank.get(name) for rank in self._held]
        ]
        if stale:
            raise RunError(
                f"{server.name} ignored a part of the update: {len(stale)} of the {len(present)} parameters "
                f"whose bytes changed still have their old checksums, first {stale[0]}. Use the serving "
                "plugin, or a MoE back end that takes live updates."
            )
        self._sent, self._held = sent, held
        self._proved += any(".experts." in name for name in present)


def read_checksums(server: Server) -> list[dict[str, str]]:
    answer = server.post("weights_checker", {"action": "raw_checksum", "selector": "target"})
    with server.reading("/weights_checker"):
        if not answer["ranks"]:
            raise ValueError("it lists no rank")
        return [dict(rank["checksums"]) for rank in answer["ranks"]]


def slot_prefixes(shapes: ModelShapes) -> dict[str, str]:
    """From a checkpoint's module to what stands before `weight` or `bias` in the server's parameter."""
    prefixes = {}
    for linear in shapes.linears:
        stack = ("w13_" if linear.module == "routed_experts.fc1" else "w2_") if linear.routed else ""
        prefixes[linear.name] = f"{linear.engine_name}.{stack}"
    return prefixes


def slot_of(prefixes: dict[str, str], block: PackedWeight, field: str) -> str:
    module, _, kind = next(iter(block.parts)).rpartition(".")
    return prefixes.get(module, f"{module}.") + (kind if field == "weight" else field)
