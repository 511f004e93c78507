"""Reads how a vLLM server was started, and refuses one that would not compute the trainer's function."""

from pathlib import Path
from typing import Any

from megatron_nvfp4.engines.http import Refusal, Server
from megatron_nvfp4.engines.same_function import require_same_function, say_unchecked
from megatron_nvfp4.models.config_file import read_model_config
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.targets.server_flags import require_trainers_policy


def read_settings(server: Server) -> dict[str, Any]:
    """Its `model_config`, once its flags have passed. Empty if it does not show them."""
    try:
        answer = server.get("server_info?config_format=json")
    except Refusal:  # the route also lists the machine's packages, which can fail
        say_unchecked(server.name, "the settings")
        return {}
    with server.reading("/server_info"):
        config = answer["vllm_config"]
        model = config["model_config"]
        flags = {
            "--dtype": model["dtype"],
            "--kv-cache-dtype": config["cache_config"]["cache_dtype"],
            "--kv-transfer-config": config["kv_transfer_config"],
            "--logits-processors": model["logits_processors"],
        }
    require_trainers_policy("vllm", server.name, flags)
    return model


def config_overrides(settings: dict[str, Any]) -> dict[str, Any]:
    return settings.get("hf_overrides") or {}


def require_same_config(server: Server, settings: dict[str, Any], shapes: ModelShapes) -> None:
    config = Path(settings.get("model", "")) / "config.json"
    if config.is_absolute() and config.is_file():
        require_same_function(server.name, shapes, read_model_config(config), config_overrides(settings))
    elif settings:
        say_unchecked(server.name, "the config.json")
