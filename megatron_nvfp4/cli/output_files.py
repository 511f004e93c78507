"""Files that an option asks for: checked before the work, and written after it."""

import os
from pathlib import Path

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.files.writing import write_atomically


def output_file(written: Path | None, option: str, overwrite: bool, *suffixes: str) -> Path | None:
    if written is None:
        return None
    path = written.expanduser()
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{option} is '{written}'. Give a file name ending in {suffixes[0]}.")
    if path.is_dir() or (os.path.lexists(path) and not overwrite):
        raise InputError(f"{path} already exists. Give {option} another name, or --overwrite a file.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path.parent} is no folder that can be written to. Give {option} another place.")
    return path


def write_output(path: Path, content: str | bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Free some space, or name another.") from None
