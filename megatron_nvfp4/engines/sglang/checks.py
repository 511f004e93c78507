"""SGLang answers 200 to unknown names and to bytes of the wrong type, so the sender does the checking."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.same_function import require_same_function, say_unchecked
from megatron_nvfp4.engines.sglang.checksums import read_checksums, slot_of, slot_prefixes
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes, describe_model
from megatron_nvfp4.packing.modelopt import model_tensors
from megatron_nvfp4.recipe import RecipeWarning
from megatron_nvfp4.targets.server_flags import require_trainers_policy
from megatron_nvfp4.transfer.manifest import Manifest

_REMEDY = "Start it on an export of this model under this recipe."


def read_settings(server: Server) -> dict[str, Any]:
    settings = server.get("server_info")
    with server.reading("/server_info"):
        if not isinstance(settings["device"], str):
            raise TypeError("its device is not a name")
        for size in ("tp_size", "pp_size", "ep_size", "dp_size"):
            if not isinstance(settings[size], int) or settings[size] < 1:
                raise ValueError(f"its {size} is {settings[size]!r}")
    if settings["dp_size"] > 1 and not settings.get("enable_dp_attention"):
        raise InputError(f"{server.name} has replicas, which take no updates. Start a server for each.")
    return settings


def require_same_distribution(server: Server, settings: dict[str, Any]) -> None:
    if settings.get("enable_hierarchical_cache"):  # a store can be attached after the start
        with server.reading("/hicache/storage-backend"):
            settings = settings | server.get("hicache/storage-backend")
    flags = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    require_trainers_policy("sglang", server.name, flags)


def config_overrides(server: Server, settings: dict[str, Any]) -> dict[str, Any]:
    with server.reading("/server_info"):
        return dict(json.loads(settings.get("json_model_override_args") or "{}"))


def require_same_model(server: Server, settings: dict[str, Any], manifest: Manifest) -> None:
    """Before anything is paused or sent: the server must have a slot of the right kind for each weight."""
    if settings.get("quantization") == "nvfp4_online":
        raise InputError(f"{server.name} quantizes BF16 weights itself, to other bytes. {_REMEDY}")
    _require_same_config(server, settings, manifest.shapes)
    present = {name for rank in read_checksums(server) for name in rank}
    slots = slot_prefixes(manifest.shapes)
    blocks = [block for bucket in manifest.buckets for block in bucket.blocks]
    for block in blocks:
        slot = slot_of(slots, block, "weight")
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


def _format_held(slot: str, present: Iterable[str]) -> str:
    if f"{slot}_scale_inv" in present:
        return "mxfp8"
    return "nvfp4" if f"{slot}_scale" in present or f"{slot}_scale_2" in present else "bf16"


def _require_same_config(server: Server, settings: dict[str, Any], shapes: ModelShapes) -> None:
    """The server reports no shapes, but its checkpoint is often on a file system that we see too."""
    served = server.get("model_info")
    with server.reading("/model_info"):
        # An update from disk moves the model's path, and leaves the config of the start in force.
        started_on = settings.get("model_path") or served["model_path"]
        model_type, config = served["model_type"], Path(started_on) / "config.json"
    if model_type != shapes.model_type:
        raise InputError(f"{server.name} serves a {model_type}, not a {shapes.model_type}. {_REMEDY}")
    if not (config.is_absolute() and config.is_file()):
        say_unchecked(server.name, "the config.json")
        return
    other = describe_model(config)
    ours, theirs = ({"experts": (one.experts,), **dict(model_tensors(one))} for one in (shapes, other))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"{name} has shape {theirs.get(name)} in {server.name} and {ours.get(name)} here. {_REMEDY}"
            )
    require_same_function(server.name, shapes, other.config, config_overrides(server, settings))
