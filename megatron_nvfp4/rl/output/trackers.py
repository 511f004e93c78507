"""Copies a run's metrics to TensorBoard, and to Weights & Biases if the run asks for it."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.rl.setup.run import Run

Log = Callable[[dict[str, Any]], None]


@contextmanager
def tracking(run: Run, steps_done: int) -> Iterator[Log]:
    settings = run.config.tracking
    with ExitStack() as stack:
        logs = [stack.enter_context(_tensorboard(run, steps_done))] if settings.tensorboard else []
        logs += [stack.enter_context(_wandb(run))] if settings.wandb_project else []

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
def _tensorboard(run: Run, steps_done: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    # Absolute, or a folder with a colon in its name would pass for a URL. The purge hides superseded steps.
    with SummaryWriter(str(run.folder.tensorboard.absolute()), purge_step=steps_done + 1) as writer:

        def log(numbers: dict[str, Any]) -> None:
            for name in numbers.keys() - {"step"}:
                writer.add_scalar(name, numbers[name], numbers["step"])
            writer.flush()

        yield log


@contextmanager
def _wandb(run: Run) -> Iterator[Log]:
    import wandb

    id_file = run.folder.wandb_id
    if not id_file.exists():
        write_atomically(id_file, os.urandom(8).hex())
    try:
        session = wandb.init(
            project=run.config.tracking.wandb_project,
            id=id_file.read_text().strip(),
            name=f"{run.plan.recipe.name} {run.folder.path.name}",
            resume="allow",
            dir=run.folder.path,
            # The job's variables may hold keys.
            config=run.config.model_dump(exclude={"job"}) | {"recipe": run.plan.recipe.to_yaml()},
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
