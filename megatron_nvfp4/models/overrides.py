"""Changes keys of a model's config.json, and nothing but those."""

from copy import deepcopy
from typing import Any

from megatron_nvfp4.errors import InputError, suggest

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
# Either can stand beside the rotary section or inside it, where it is no part of the scaling.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")


def with_overrides(written: dict[str, Any], overrides: dict[str, Any], where: str = "") -> dict[str, Any]:
    """Mappings are merged. A value that the config holds in two places or spellings changes in both."""
    config = deepcopy(written)
    for key, value in overrides.items():
        if key not in written:
            problem = f"the model's config has no '{where}{key}'. {suggest(key, written)}"
            raise InputError(f"model_overrides: {problem}")
        if key in _ROPE_SECTIONS:
            _change_rope(config, key, value)
        elif key.endswith("_config") and isinstance(value, dict) and isinstance(config[key], dict):
            config[key] = with_overrides(config[key], value, f"{where}{key}.")
        else:
            config[key] = _merged(config[key], value)
        for section in _rope_sections(config) if key in _ROPE_BASICS else ():
            section |= {key: value} if key in section else {}
        if key in (config.get("text_config") or {}):
            config["text_config"] = with_overrides(config["text_config"], {key: value})
    if isinstance(layers := overrides.get("num_hidden_layers"), int):
        for key in ("layer_types", "mlp_layer_types", "indexer_types"):
            if isinstance(config.get(key), list) and key not in overrides:
                config[key] = _resized(config[key], layers, where + key)
    return config


def changes_depth(overrides: dict[str, Any]) -> bool:
    return "num_hidden_layers" in (*overrides, *(overrides.get("text_config") or ()))


def _merged(below: Any, value: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(value, dict)):
        return value
    return below | {key: _merged(below.get(key), item) for key, item in value.items()}


def _rope_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config[key] for key in _ROPE_SECTIONS if isinstance(config.get(key), dict)]


def _change_rope(config: dict[str, Any], key: str, value: Any) -> None:
    """transformers reads only one of the two sections. Null removes the scaling."""
    if not isinstance(value, dict | None):
        raise InputError(f"model_overrides: {key} must be a mapping, such as {{rope_type: yarn, factor: 4}}.")
    sections = _rope_sections(config)
    below = {name: item for section in sections for name, item in section.items()}
    if value is None:
        basics = {name: below[name] for name in _ROPE_BASICS if name in below}
        changed = {"rope_type": "default"} | basics if basics else None
    else:
        changed = _merged(below, value)
        if kind := value.get("rope_type") or value.get("type"):
            changed |= {name: kind for name in ("rope_type", "type") if name in changed}
        config |= {name: value[name] for name in _ROPE_BASICS if name in value and name in config}
    config |= {name: deepcopy(changed) for name in _ROPE_SECTIONS if name == key or config.get(name)}


def _resized(kinds: list[Any], layers: int, key: str) -> list[Any]:
    if layers > len(kinds) and any(kind != kinds[0] for kind in kinds):
        raise InputError(f"model_overrides: {key} lists {len(kinds)} layers. Override it too, with {layers}.")
    return (kinds + kinds[:1] * (layers - len(kinds)))[:layers]
