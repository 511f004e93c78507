"""A run's folder: its settings, metrics and checkpoints. Only rank 0 writes here, except for shards."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from megatron_nvfp4.checkpoints.locate import iteration_folder
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.writing import try_lock, write_atomically
from megatron_nvfp4.recipe import Recipe
from megatron_nvfp4.rl.output.checkpoint_folder import CheckpointFolder
from megatron_nvfp4.rl.output.step_lines import append_lines, read_lines, set_aside_after
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.rl.setup.saved_settings import COMMAND_LINE_NAME, Key, command_line_record
from megatron_nvfp4.transfer.update_folders import updates_in

_LOCK_PATIENCE_SECONDS = 3


def folder_name(recipe: Recipe) -> str:
    return "".join(char if char.isalnum() else "-" for char in recipe.name)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "run.yaml"
        self.metrics = path / "metrics.jsonl"
        self.transcripts = path / "transcripts.jsonl"
        self.plot = path / "metrics.png"
        self.checkpoints = CheckpointFolder(path / "checkpoints")
        self.starting_policy = path / "starting_policy"
        self.tensorboard = path / "tensorboard"
        self.engine_weights = path / "engine_weights"
        self.wandb_id = path / "wandb_id.txt"

    @classmethod
    def unused(cls, recipe: Recipe) -> "RunFolder":
        stem = f"runs/{folder_name(recipe)}-{datetime.now():%Y%m%d-%H%M%S}"
        paths = (Path(f"{stem}-{number}" if number else stem) for number in count())
        return cls(next(path for path in paths if not path.exists()))

    def holds_run(self) -> bool:
        """A run.yaml alone does not count, since it may be a config that the user wrote."""
        return self.settings.exists() and (self.metrics.exists() or bool(self.checkpoints.saved()))

    def check(self, resume: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder that does not exist yet.")
        if self.path.is_dir() and not all(map(self._is_leftover, self.path.iterdir())):
            if not self.holds_run():
                raise InputError(f"{self.path} already exists and is not empty. Give --out a new folder.")
            if not resume:
                raise InputError(
                    f"{self.path} already holds a run. Continue it with --resume, or give --out a new folder."
                )
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(
                f"Cannot write to {self.path}: {nearest} is not a writable folder. Choose another --out."
            )

    def latest_checkpoint(self) -> Path | None:
        """By its small files alone. Its data is verified when it is loaded."""
        resumption = self.checkpoints.resume()
        return resumption.checkpoint if resumption else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.path, os.O_RDONLY)
        with ExitStack() as leaving:
            leaving.callback(os.close, handle)
            self._wait_for_lock(handle)
            if is_new:
                leaving.callback(self._remove_if_empty)
            yield

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def _wait_for_lock(self, handle: int) -> None:
        """A killed run's forked processes share its lock, and take a moment to end."""
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while not try_lock(handle):
            if time.monotonic() > deadline:
                raise InputError(
                    f"Another run is writing to {self.path}. Stop it, or give --out a new folder."
                )
            time.sleep(0.05)

    def begin(self, config: RunConfig, recipe: Recipe, steps_done: int, command_line: Iterable[Key]) -> None:
        set_aside_after(self.metrics, steps_done)  # first, so that run.yaml never stands alone
        if self.transcripts.exists():
            set_aside_after(self.transcripts, steps_done)
        settings = config.model_dump() | {"recipe": "recipe.yaml"}
        write_atomically(self.settings, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
        write_atomically(self.path / "recipe.yaml", recipe.to_yaml())
        write_atomically(self.path / COMMAND_LINE_NAME, command_line_record(command_line))

    def log(self, metrics: dict[str, Any]) -> None:
        append_lines(self.metrics, [metrics])

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.metrics)

    def staging(self) -> Path:
        return self.path / "checkpoint.partial"

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging(), ignore_errors=True)
        self.staging().mkdir()

    def clear_engine_weights(self) -> None:
        """Deletes earlier starts' updates. They are this run's own, so unlike the sync it needs no locks."""
        for folder in updates_in(self.engine_weights):
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self, target: Path, model_config: dict[str, Any]) -> None:
        """Renames the staging folder to `target`. A folder already there is left from a killed save."""
        write_atomically(self.staging() / "config.json", json.dumps(model_config, indent=2))
        for path in self.staging().iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(exist_ok=True)
        self.staging().rename(target)

    def commit_checkpoint(self, step: int, keep: int | None, model_config: dict[str, Any]) -> None:
        """Without `keep`, no earlier one is deleted."""
        target = iteration_folder(self.checkpoints.path, step)
        self.commit(target, model_config)
        self.checkpoints.mark(target)
        if keep is not None:
            self.checkpoints.prune(keep, self.staging())

    def _is_leftover(self, entry: Path) -> bool:
        """Whether a run that was killed before its first step left this behind."""
        return entry.name.endswith(".partial") or (entry == self.metrics and not entry.stat().st_size)
