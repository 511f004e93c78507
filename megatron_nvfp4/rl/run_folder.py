"""A run's folder: its settings, metrics and checkpoints. Rank 0 alone writes here, but for shards."""

import fcntl
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from megatron_nvfp4._atomic_files import write_atomically
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.recipe import Recipe
from megatron_nvfp4.recipe.record import LATEST_NAME, iteration_folder, latest_checkpoint
from megatron_nvfp4.rl.config import RunConfig


def folder_name(recipe: Recipe) -> str:
    return "".join(char if char.isalnum() else "-" for char in recipe.name)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "run.yaml"
        self.metrics = path / "metrics.jsonl"
        self.plot = path / "metrics.png"
        self.checkpoints = path / "checkpoints"
        self.starting_policy = path / "starting_policy"
        self.tensorboard = path / "tensorboard"
        self.wandb_id = path / "wandb_id.txt"

    @classmethod
    def unused(cls, recipe: Recipe) -> "RunFolder":
        stem = f"runs/{folder_name(recipe)}-{datetime.now():%Y%m%d-%H%M%S}"
        paths = (Path(f"{stem}-{number}" if number else stem) for number in count())
        return cls(next(path for path in paths if not path.exists()))

    def check(self, resume: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder that does not exist yet.")
        if self.path.is_dir() and any(not entry.name.endswith(".partial") for entry in self.path.iterdir()):
            if not self.settings.exists():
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
        return latest_checkpoint(self.checkpoints)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.path, os.O_RDONLY)
        try:
            self._lock(handle)
            yield
        finally:
            os.close(handle)

    @contextmanager
    def opened(self, config: RunConfig, recipe: Recipe, resume: bool, steps_done: int) -> Iterator[None]:
        with self.locked():
            self.check(resume)
            settings = config.model_dump() | {"recipe": "recipe.yaml"}
            write_atomically(self.settings, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
            write_atomically(self.path / "recipe.yaml", recipe.to_yaml())
            self._set_aside_metrics_after(steps_done)
            yield

    def log(self, metrics: dict[str, Any]) -> None:
        finite = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in metrics.items()
        }
        with self.metrics.open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.metrics.read_text().splitlines()]

    def staging(self) -> Path:
        return self.path / "checkpoint.partial"

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging(), ignore_errors=True)
        self.staging().mkdir()

    def commit(self, target: Path, model_config: dict[str, Any]) -> None:
        """Whatever lies at `target` was never named as the latest: a kill came before that."""
        write_atomically(self.staging() / "config.json", json.dumps(model_config, indent=2))
        for path in self.staging().iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(exist_ok=True)
        self.staging().rename(target)

    def commit_checkpoint(self, step: int, keep: int, model_config: dict[str, Any]) -> None:
        target = iteration_folder(self.checkpoints, step)
        self.commit(target, model_config)
        write_atomically(self.checkpoints / LATEST_NAME, str(step))
        for old in sorted(path for path in self.checkpoints.glob("iter_*") if path <= target)[:-keep]:
            old.rename(self.staging())  # so that a half-deleted one never looks like a checkpoint
            shutil.rmtree(self.staging())

    def _lock(self, handle: int) -> None:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another run is writing to {self.path}. Stop it, or give --out a new folder."
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks

    def _set_aside_metrics_after(self, steps_done: int) -> None:
        """Steps past the checkpoint are taken again."""
        lines = self.metrics.read_text().splitlines(keepends=True) if self.metrics.exists() else []
        if lines[steps_done:]:
            with (self.path / "metrics.superseded.jsonl").open("a") as file:
                file.writelines(line.rstrip("\n") + "\n" for line in lines[steps_done:])
        write_atomically(self.metrics, "".join(lines[:steps_done]))
