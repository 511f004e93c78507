"""The folders that hold updates on disk. A sync locks its own, so it can tell those of a killed one."""

import os
import shutil
import uuid
from collections.abc import Container
from pathlib import Path

from megatron_nvfp4.files.writing import clear_unlocked, try_lock

_NAME_LENGTHS = (12, 16)  # whole checkpoints of 0.3.0 had the shorter


def new_update_id() -> str:
    return uuid.uuid4().hex[: _NAME_LENGTHS[-1]]


def update_folder(parent: Path, update: str) -> Path:
    return parent / f"weights-{update}"


def updates_in(parent: Path) -> list[Path]:
    """Whole or half written, and no other files."""
    names = [f"weights-{'[0-9a-f]' * length}" for length in _NAME_LENGTHS]
    return [path for name in names for pattern in (name, f".{name}.partial") for path in parent.glob(pattern)]


def clear_abandoned(parent: Path) -> None:
    """Removes the updates that no live sync holds. Without locks that cannot be told, so all stay."""
    clear_unlocked(updates_in(parent))


class UpdateFolders:
    def __init__(self) -> None:
        self._locks: dict[Path, int] = {}

    def hold(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._locks[folder] = os.open(folder, os.O_RDONLY)
        try_lock(self._locks[folder])

    def keep_only(self, newest: Container[Path]) -> None:
        for folder in [folder for folder in self._locks if folder not in newest]:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(self._locks.pop(folder))

    def close(self) -> None:
        while self._locks:
            os.close(self._locks.popitem()[1])
