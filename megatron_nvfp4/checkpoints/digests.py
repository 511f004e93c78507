"""Digests of a training checkpoint's files. PyTorch loads altered bytes without complaint."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from megatron_nvfp4.errors import Damaged, InputError
from megatron_nvfp4.files.text import read_json_object, read_versioned_json
from megatron_nvfp4.files.writing import write_atomically

DIGESTS_NAME = "digests.json"
_VERSION = 1


def digests_of(paths: Iterable[Path]) -> dict[str, str]:
    return {path.name: _digest(path) for path in paths}


def write_digests(checkpoint: Path, digests: dict[str, str]) -> None:
    content = {"version": _VERSION, "sha256": dict(sorted(digests.items()))}
    write_atomically(checkpoint / DIGESTS_NAME, json.dumps(content, indent=2))


def verify_digests(checkpoint: Path, part: int = 0, parts: int = 1) -> None:
    """Reads one of `parts` shares of the files. Megatron's own checkpoints and 0.1.0's have no digests."""
    if not (checkpoint / DIGESTS_NAME).exists():
        return
    require_json(checkpoint, DIGESTS_NAME)
    recorded = read_versioned_json(checkpoint / DIGESTS_NAME, _VERSION).get("sha256")
    if not isinstance(recorded, dict):
        raise Damaged(f"{checkpoint} is damaged: {DIGESTS_NAME} lists no files.")
    for name in list(recorded)[part::parts]:
        try:
            found = _digest(checkpoint / Path(name).name)
        except OSError as error:
            raise Damaged(f"{checkpoint} is damaged: {name} cannot be read ({error.strerror}).") from None
        if found != recorded[name]:
            raise Damaged(f"{checkpoint} is damaged: {name} differs from what was saved.")


def require_json(checkpoint: Path, name: str) -> None:
    try:
        read_json_object(checkpoint / name)
    except InputError:
        raise Damaged(f"{checkpoint} is damaged: {name} is missing, empty or no JSON object.") from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
