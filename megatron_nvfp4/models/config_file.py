"""Finds a model's config.json."""

import os
import re
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import download_config
from megatron_nvfp4.files.text import read_json_object

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_model_config(model: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of config.json, given that file, its folder or a Hugging Face id."""
    written = os.path.expanduser(model)  # noqa: PTH111 (unlike Path's methods, these never raise)
    if os.path.isdir(written):  # noqa: PTH112
        return read_json_object(Path(written) / "config.json")
    if os.path.exists(written):  # noqa: PTH110
        return read_json_object(Path(written))
    if not _HUB_ID.fullmatch(written) or written.endswith(".json"):
        raise InputError(
            f"The model '{written}' is no file or folder. Give a config.json, its folder, or a "
            "Hugging Face id such as Qwen/Qwen3-30B-A3B."
        )
    return read_json_object(download_config(written))
