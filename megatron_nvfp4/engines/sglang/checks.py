"""SGLang answers 200 to unknown names and to bytes of the wrong type, so the sender does the checking."""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from megatron_nvfp4.engines.base import Manifest
from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.models.shapes import ModelShapes, describe_model
from megatron_nvfp4.packing.buckets import FilledBucket, PackedWeight
from megatron_nvfp4.packing.modelopt import model_tensors
from megatron_nvfp4.recipe import RecipeWarning

_VOCABULARY_MULTIPLE = 64
_REMEDY = "Start it on an export of this model under this recipe."


def checksums_reproducible(settings: dict[str, Any]) -> bool:
    """GPU kernels repack their weights, and several ranks each hash a part."""
    return settings["device"] == "cpu" and settings["tp_size"] * settings["pp_size"] == 1


def require_same_model(server: Server, settings: dict[str, Any], manifest: Manifest) -> None:
    """Before anything is paused or sent: the server must have a slot of the right kind for each weight."""
    if settings["dp_size"] > 1 and not settings.get("enable_dp_attention"):
        raise InputError(f"{server.name} has replicas, which take no updates. Start a server for each.")
    if settings.get("quantization") == "nvfp4_online":
        raise InputError(f"{server.name} quantizes BF16 weights itself, to other bytes. {_REMEDY}")
    _require_same_shapes(server, manifest.shapes)
    present = {name for rank in _hashes(server) for name in rank}
    slots = _slot_prefixes(manifest.shapes)
    blocks = [block for bucket in manifest.buckets for block in bucket.blocks]
    for block in blocks:
        slot = _slot(slots, block, "weight")
        if slot not in present:
            raise InputError(f"{server.name} has no parameter {slot}. {_REMEDY}")
        held = _format_held(slot, present)
        sent = "bf16" if block.format is None else type(block.format).__name__.lower()
        if held != sent:
            raise InputError(
                f"{server.name} holds {slot} in {held}, and the plan has it in {sent}. {_REMEDY}"
            )
    if "lm_head.weight" in present and all(block.weight.role != "head" for block in blocks):
        raise InputError(
            f"{server.name} does not tie this family's head to its embedding, so the head would never be "
            "updated. Use a model with tie_word_embeddings false."
        )
    quantizes_inputs = any(p.quantized and p.activations != "bf16" for p in manifest.plan.precisions())
    if quantizes_inputs and settings.get("moe_runner_backend") == "marlin":
        message = f"{server.name} runs Marlin, which ignores the recipe's quantized activations."
        warnings.warn(message, RecipeWarning, stacklevel=2)


class Checksums:
    """The SHA-256 of each of the server's fused parameters, from the bytes as they are sent."""

    def __init__(self, manifest: Manifest) -> None:
        self._slots = _slot_prefixes(manifest.shapes)
        self._sums: dict[str, Any] = defaultdict(hashlib.sha256)

    def add(self, filled: FilledBucket) -> None:
        data = filled.data.cpu()
        for block in filled.bucket.blocks:  # in the order of their experts
            for field, stored in block.fields.items():
                digest = self._sums[_slot(self._slots, block, field)]
                digest.update(data[filled.bucket.spans[block, field]].numpy())
                if block.weight.role in ("embedding", "head"):
                    _, rows, columns = stored.shape
                    digest.update(bytes(-rows % _VOCABULARY_MULTIPLE * columns * torch.bfloat16.itemsize))

    def require_equal(self, server: Server) -> None:
        expected = {name: digest.hexdigest() for name, digest in self._sums.items()}
        self._sums.clear()
        for rank in _hashes(server):
            # MXFP8's block scales have another name there.
            found = {name.removesuffix("_inv"): digest for name, digest in rank.items()}
            if wrong := [name for name in expected if found.get(name) != expected[name]]:
                raise RunError(
                    f"{server.name} does not hold the bytes that were sent: {len(wrong)} of {len(expected)} "
                    f"checksums differ, first {wrong[0]}. Update again. If the server repacks or splits its "
                    "weights, or is not in BF16, use the probe check."
                )


def _hashes(server: Server) -> list[dict[str, str]]:
    answer = server.post("weights_checker", {"action": "raw_checksum", "selector": "target"})
    return [rank["checksums"] for rank in answer["ranks"]]


def _slot_prefixes(shapes: ModelShapes) -> dict[str, str]:
    """From a checkpoint's module to what stands before `weight` or `bias` in the server's parameter."""
    prefixes = {}
    for linear in shapes.linears:
        stack = ("w13_" if linear.module == "routed_experts.fc1" else "w2_") if linear.routed else ""
        prefixes[linear.name] = f"{linear.engine_name}.{stack}"
    return prefixes


def _slot(prefixes: dict[str, str], block: PackedWeight, field: str) -> str:
    module, _, kind = next(iter(block.parts)).rpartition(".")
    return prefixes.get(module, f"{module}.") + (kind if field == "weight" else field)


def _format_held(slot: str, present: Iterable[str]) -> str:
    if f"{slot}_scale_inv" in present:
        return "mxfp8"
    return "nvfp4" if f"{slot}_scale" in present or f"{slot}_scale_2" in present else "bf16"


def _require_same_shapes(server: Server, shapes: ModelShapes) -> None:
    """The server reports no shapes, but its checkpoint is often on a file system that we see too."""
    served = server.get("model_info")
    if served["model_type"] != shapes.model_type:
        raise InputError(
            f"{server.name} serves a {served['model_type']}, not a {shapes.model_type}. {_REMEDY}"
        )
    config = Path(served["model_path"]) / "config.json"
    if not (config.is_absolute() and config.is_file()):
        return
    other = describe_model(config)
    ours, theirs = ({"experts": (one.experts,), **dict(model_tensors(one))} for one in (shapes, other))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"{name} has shape {theirs.get(name)} in {server.name} and {ours.get(name)} here. {_REMEDY}"
            )
