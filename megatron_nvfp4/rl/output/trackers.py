"""Copies a run's metrics to TensorBoard, and to Weights & Biases if the run asks for it."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import Tracking

Log = Callable[[dict[str, Any]], None]
_logger = logging.getLogger(__name__)


@contextmanager
def tracking(
    settings: Tracking, folder: RunFolder, recipe: str, described: dict[str, Any], steps_done: int
) -> Iterator[Log]:
    """`described` holds the run's settings, as Weights & Biases shows them."""
    with ExitStack() as stack:
        logs: dict[str, Log] = {}
        if settings.tensorboard:
            logs["TensorBoard"] = _TensorBoard(folder.tensorboard, steps_done)
        if settings.wandb_project:
            wandb = _wandb(settings.wandb_project, folder, recipe, described)
            logs["Weights & Biases"] = stack.enter_context(wandb)

        def log(metrics: dict[str, Any]) -> None:
            numbers = {
                name: value
                for name, value in metrics.items()
                if isinstance(value, int | float) and math.isfinite(value)
            }
            for name, one in list(logs.items()):
                try:
                    one(numbers)
                except Exception as error:  # a copy of the metrics is not worth the run
                    _logger.warning("%s gets no more metrics from this run: %r", name, error)
                    del logs[name]

        yield log


class _TensorBoard:
    """Writes its records itself, since SummaryWriter's thread meets a full disk with a traceback."""

    def __init__(self, folder: Path, steps_done: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        # The start of a session hides the steps that are taken again.
        self._pending = [
            Event(wall_time=time.time(), file_version="brain.Event:2"),
            Event(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START)),
        ]

    def __call__(self, numbers: dict[str, Any]) -> None:
        values = [Summary.Value(tag=name, simple_value=numbers[name]) for name in numbers if name != "step"]
        step = Event(wall_time=time.time(), step=numbers["step"], summary=Summary(value=values))
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            for event in (*self._pending, step):
                RecordWriter(file).write(event.SerializeToString())
        self._pending = []


@contextmanager
def _wandb(project: str, folder: RunFolder, recipe: str, described: dict[str, Any]) -> Iterator[Log]:
    import wandb

    id_file = folder.wandb_id
    identifier = id_file.read_text(errors="replace").strip() if id_file.exists() else ""
    if not identifier.isalnum():
        write_atomically(id_file, identifier := os.urandom(8).hex())
    try:
        session = wandb.init(
            project=project,
            id=identifier,
            # Every job calls its run's folder `train`.
            name=f"{recipe} {Path(*folder.path.resolve().parts[-2:])} {identifier[:4]}",
            resume="allow",
            dir=folder.path,
            config=described,
            settings=wandb.Settings(silent=True, console="off"),
        )
    except wandb.Error as error:
        raise InputError(
            f"Weights & Biases refused the run: {error}\nRun `wandb login`, or set WANDB_MODE=offline, "
            "and go on with --resume."
        ) from None
    exit_code = 1
    try:  # as a context manager, it would print a traceback for a stop that was asked for
        session.define_metric("*", step_metric="step")  # its own counter cannot go back after a resume
        yield session.log
        exit_code = 0
    finally:
        session.finish(exit_code)
