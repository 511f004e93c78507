"""A run's checkpoints: which of them it can resume from, and which it keeps."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from megatron_nvfp4.checkpoints.digests import require_json
from megatron_nvfp4.checkpoints.locate import LATEST_NAME
from megatron_nvfp4.checkpoints.record import RECORD_NAME
from megatron_nvfp4.errors import Damaged
from megatron_nvfp4.files.writing import write_atomically


@dataclass(frozen=True)
class Resumption:
    checkpoint: Path
    damaged: dict[Path, str]
    """The checkpoints that were passed over, each with its fault."""


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.marker = path, path / LATEST_NAME

    def saved(self) -> dict[int, Path]:
        """By step, the newest first."""
        found = (path for path in self.path.glob("iter_*") if re.fullmatch(r"iter_[0-9]+", path.name))
        return dict(sorted(((_step_of(path), path) for path in found), reverse=True))

    def marked_step(self) -> int | None:
        """None if Megatron's marker file is missing, or names no checkpoint that is here."""
        try:
            step = int(self.marker.read_bytes())
        except (OSError, ValueError):
            return None
        return step if step in self.saved() else None

    def resume(self, load: Callable[[Path], object] = lambda _: None) -> Resumption | None:
        """The newest that is whole, from the marker backwards. `load` raises Damaged for one that is not."""
        marked = self.marked_step() or 0
        damaged: dict[Path, str] = {}
        # One past the marker is a last resort: the marker may have been set back on purpose.
        for checkpoint in sorted(self.saved().values(), key=lambda path: _step_of(path) > marked):
            try:
                for name in ("metadata.json", "config.json", RECORD_NAME):
                    require_json(checkpoint, name)
                load(checkpoint)
                return Resumption(checkpoint, damaged)
            except Damaged as error:
                damaged[checkpoint] = str(error)
        if damaged or self.marker.exists():
            remedy = f"No whole checkpoint is left in {self.path}. Restore one, or start a new run elsewhere."
            raise Damaged("\n".join([*damaged.values(), remedy]))
        return None

    def settle(self, resumption: Resumption) -> None:
        """Marks the checkpoint that loaded. Damaged ones are renamed, so they push no whole one out."""
        self.mark(resumption.checkpoint)
        for path in resumption.damaged:
            names = (path.with_name(f"damaged-{number}-{path.name}") for number in count(1))
            path.rename(next(name for name in names if not name.exists()))

    def mark(self, checkpoint: Path) -> None:
        if self.marked_step() != _step_of(checkpoint):
            write_atomically(self.marker, str(_step_of(checkpoint)))

    def prune(self, keep: int, scratch: Path) -> None:
        marked = self.marked_step() or 0
        for old in [path for step, path in self.saved().items() if step <= marked][keep:]:
            old.rename(scratch)  # so that a half-deleted one never looks like a checkpoint
            shutil.rmtree(scratch)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("iter_"))
