"""Finds models and data sets, downloading those that are named by their Hugging Face id."""

import re
from pathlib import Path

from megatron_nvfp4.errors import InputError

WEIGHT_FILES = tuple(
    f"*.{suffix}"
    for suffix in ("safetensors", "bin", "pt", "pth", "ckpt", "distcp", "gguf", "h5", "msgpack", "onnx*")
)
HUB_PREFIX = "hf://datasets/"
_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]


def model_folder(model: str) -> Path:
    path = Path(model).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=_WANTED))
    except Exception as error:  # the hub client passes on its HTTP library's own exceptions
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"Cannot download '{model}': {reason}\nTry again, or give the path of a local copy."
        ) from None


def download_companions(hub_id: str) -> Path | None:
    """Adds all but the weights to the model's folder in the cache. None if the hub does not give them."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, ignore_patterns=[*WEIGHT_FILES, ".*"]))
    except Exception:  # as above
        return None


def cached_folder(hub_id: str) -> Path | None:
    """What earlier downloads left of the model, without asking the hub."""
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(hub_id, "config.json")
    except ValueError:  # a path that is gone
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def local_model_folder(model: str) -> Path | None:
    """None for a model on the hub, and for a path that is gone."""
    return model_folder(model) if Path(model).expanduser().exists() else None


def has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("model.safetensors", "model.safetensors.index.json"))


def hub_file(prompts: str) -> tuple[str, str] | None:
    """The data set and its file, which is empty for the whole set; None for a path."""
    if not prompts.startswith("hf://"):
        return None
    if not (match := re.fullmatch(rf"{HUB_PREFIX}([\w.-]+/[\w.-]+)(?:/(.*))?", prompts)):
        raise InputError(f"prompts: write '{prompts}' like {HUB_PREFIX}OWNER/NAME, or with /FILE at the end.")
    return match[1], match[2] or ""


def hub_data_set(prompts: str) -> str | None:
    """The id, if this names a whole data set on the hub."""
    place = hub_file(prompts)
    return place[0] if place and not place[1] else None


def prompts_file(prompts: str) -> Path:
    if (place := hub_file(prompts)) is None:
        return Path(prompts).expanduser()
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(*place, repo_type="dataset"))
    except Exception as error:  # the hub client passes on its HTTP library's own exceptions
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"Cannot download {prompts}: {reason}\nGive the path of a local copy.") from None


def download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except Exception as error:  # the hub client passes on its HTTP library's own exceptions
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"The model '{hub_id}' is no file or folder, and Hugging Face gave no config.json for it: "
            f"{reason}\nCheck the name and your access (HF_TOKEN), or give the path of a local copy."
        ) from None
