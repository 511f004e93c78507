"""The files that go along with a model's weights: tokenizer, templates, code, licences."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import (
    WEIGHT_FILES,
    cached_folder,
    download_companions,
    has_weights,
    model_folder,
)

MOST_BYTES = 256 * 2**20

# These describe the source's weights, and would mislead an engine about the export's.
_OUTDATED = ("config.json", "hf_quant_config.json", "quant*_config.json", "recipe.yaml", "*.index.json")
# A subfolder may as well hold a trainer's logs, so only these are taken from it.
_IN_SUBFOLDERS = ("*.py", "*.jinja", "*.json", "*.txt", "*.md", "*.model", "*.tiktoken", "LICEN[CS]E*")
# A folder without weights, such as one of configs, may hold anything.
_WITHOUT_WEIGHTS = (
    "tokenizer*",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "generation_config.json",
    "*processor_config.json",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "LICEN[CS]E*",
)


def read_companions(model: str | None, warn: Callable[[str], None]) -> dict[str, bytes]:
    """Their content by relative path, from a folder or a Hugging Face id. Warns of what it leaves out."""
    if model and Path(model).expanduser().exists():
        return _read(folder := model_folder(model), has_weights(folder), warn)
    if not (model and (cached := cached_folder(model))):
        warn("The model that the run began with was not found, so its tokenizer is left out. Give --config.")
        return {}
    if (whole := download_companions(model)) is None:
        warn(f"The hub did not give the other files of {model}, so its code or licence may be left out.")
    return _read(whole or cached, True, warn)


def _read(folder: Path, own: bool, warn: Callable[[str], None]) -> dict[str, bytes]:
    """`own`: the folder is the model's alone."""
    files, left_out, room = {}, [], MOST_BYTES
    try:
        # The model's own folder first, and there the small files, since a tokenizer matters most.
        for path in sorted(_candidates(folder, own), key=lambda path: (len(path.parts), path.stat().st_size)):
            name, size = path.relative_to(folder).as_posix(), path.stat().st_size
            if size > room:
                left_out.append(name)
            else:
                files[name], room = path.read_bytes(), room - size
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if left_out:
        warn(
            f"Files beside the weights are copied up to {MOST_BYTES // 2**20} MiB, so {left_out[0]} and "
            f"{len(left_out) - 1} more are left out. Copy in those that you need."
        )
    return files


def _candidates(folder: Path, own: bool) -> Iterator[Path]:
    if not own:
        yield from (path for path in folder.iterdir() if path.is_file() and _is(path, *_WITHOUT_WEIGHTS))
        return
    for place, subfolders, names in os.walk(folder):
        paths, top = [Path(place, name) for name in names], Path(place) == folder
        if not top and any(_is(path, *WEIGHT_FILES, "run.yaml") for path in paths):
            subfolders.clear()  # another model, or a run
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        for path in filter(Path.is_file, paths):
            if not _is(path, ".*", *WEIGHT_FILES, *_OUTDATED) if top else _is(path, *_IN_SUBFOLDERS):
                yield path


def _is(path: Path, *patterns: str) -> bool:
    return any(map(path.match, patterns))
