"""Copies a run's metrics to TensorBoard, and to Weights & Biases if the run asks for it."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import Tracking

Log = Callable[[dict[str, Any]], None]


@contextmanager
def tracking(
    settings: Tracking, folder: RunFolder, recipe: str, described: dict[str, Any], steps_done: int
) -> Iterator[Log]:
    """`described` holds the run's settings, as Weights & Biases shows them."""
    with ExitStack() as stack:
        logs = (
            [stack.enter_context(_tensorboard(folder.tensorboard, steps_done))]
            if settings.tensorboard
            else []
        )
        if settings.wandb_project:
            logs.append(stack.enter_context(_wandb(settings.wandb_project, folder, recipe, described)))

        def log(metrics: dict[str, Any]) -> None:
            numbers = {
                name: value
                for name, value in metrics.items()
                if isinstance(value, int | float) and math.isfinite(value)
            }
            for one in logs:
                one(numbers)

        yield log


@contextmanager
def _tensorboard(folder: Path, steps_done: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    # Absolute, or a folder with a colon in its name would pass for a URL. The purge hides superseded steps.
    with SummaryWriter(str(folder.absolute()), purge_step=steps_done + 1) as writer:

        def log(numbers: dict[str, Any]) -> None:
            for name in numbers.keys() - {"step"}:
                writer.add_scalar(name, numbers[name], numbers["step"])
            writer.flush()

        yield log


@contextmanager
def _wandb(project: str, folder: RunFolder, recipe: str, described: dict[str, Any]) -> Iterator[Log]:
    import wandb

    id_file = folder.wandb_id
    if not id_file.exists():
        write_atomically(id_file, os.urandom(8).hex())
    try:
        session = wandb.init(
            project=project,
            id=id_file.read_text().strip(),
            name=f"{recipe} {folder.path.name}",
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
