"""Saves a run's trainer, and resumes it. All ranks must call this together."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from megatron_nvfp4.checkpoints.record import read_record, write_record
from megatron_nvfp4.errors import Diverged, InputError, RunError
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import MicroBatch
from megatron_nvfp4.rl.output.checkpoint_folder import Resumption
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import Checkpoints
from megatron_nvfp4.rl.setup.fingerprints import Fingerprints
from megatron_nvfp4.rl.setup.policy_spec import PolicySpec
from megatron_nvfp4.tasks.problems import Position
from megatron_nvfp4.trainer.checkpoint import load_state, save_state
from megatron_nvfp4.trainer.failures import without_time_limit
from megatron_nvfp4.trainer.ranks import FailureVote, on_first_rank


@dataclass(frozen=True)
class Progress:
    """How far the run has come. Every random draw follows from this and the seed."""

    steps: int = 0
    position: Position = field(default_factory=Position)
    weight_version: int = 0


@dataclass(frozen=True)
class Identity:
    """What a checkpoint keeps, so that a later command can be compared with this one."""

    settings: dict[str, Any]
    fingerprints: Fingerprints
    saved_fingerprints: Fingerprints
    """Of the run until now, as far as they are known."""


class Checkpointer:
    def __init__(
        self,
        settings: Checkpoints,
        folder: RunFolder,
        policy: PolicySpec,
        identity: Identity,
        trainer: Trainer,
        display: Display,
    ) -> None:
        self._settings, self._folder, self._policy = settings, folder, policy
        self._identity, self._trainer, self._display = identity, trainer, display
        self.progress = Progress()
        self.resumption: Resumption | None = None
        self._saved_steps, self._updates_of_whole_steps = 0, 0
        self._last_batches: list[MicroBatch] = []
        self._was_skipped = False
        self._saving, self._vote = False, FailureVote()

    def resume(self, prompts: int) -> None:
        """`prompts` is the length of a pass over the data."""
        checkpoints, trainer, display = self._folder.checkpoints, self._trainer, self._display
        resumption = checkpoints.resume(lambda path: load_state(path, trainer.chunks, trainer.optimizer))
        assert resumption is not None
        record = read_record(resumption.checkpoint)
        if record is None or record.progress.keys() != {"steps", "problems", "weight_version"}:
            raise InputError(
                f"{resumption.checkpoint} was not written by `train`. Start from it with `load`."
            )
        position = Position(record.progress["problems"], frozenset(record.run.get("used_ahead", ())))
        fingerprints = record.run.get("fingerprints") or self._identity.saved_fingerprints
        if fingerprints.get("prompts") not in (None, self._identity.fingerprints["prompts"]):
            display.say("The prompts have changed, so a new pass over the data begins.")
            position = position.next_pass(prompts)
        self.progress = Progress(record.progress["steps"], position, record.progress["weight_version"])
        self.resumption, self._saved_steps = resumption, self.progress.steps
        if checkpoints.marked_step() is None:
            display.warn(f"{checkpoints.marker} is missing or names no checkpoint. Taking the newest.")
        for fault in resumption.damaged.values():
            display.warn(f"{fault} Falling back to {resumption.checkpoint.name}.")
        display.say(f"Resuming after step {self.progress.steps}.")

    def step_finished(self, progress: Progress, batches: list[MicroBatch], was_skipped: bool) -> None:
        """`batches` are those of one of its updates."""
        self._last_batches, self._was_skipped = (
            batches[: self._policy.parallel.fewest_microbatches],
            was_skipped,
        )
        self.progress, self._updates_of_whole_steps = progress, self._trainer.updates_begun

    def save(self, prune: bool = True) -> None:
        if not self._settings.save:
            return
        folder, step, self._saving = self._folder, self.progress.steps, True
        # An engine notices only at the next step, if at all.
        if not self._trainer.is_sound(self._last_batches, with_gradient=self._was_skipped):
            raise Diverged(
                f"The model has diverged by step {step}, so that step is not saved. Lower optimizer.lr."
            )
        on_first_rank(folder.clear_staging)
        save_state(folder.staging(), self._trainer.chunks, self._trainer.optimizer, step)

        def commit() -> None:
            position, identity = self.progress.position, self._identity
            progress = {
                "steps": step,
                "problems": position.first_unused,
                "weight_version": self.progress.weight_version,
            }
            run = {
                "settings": identity.settings,
                "fingerprints": identity.fingerprints,
                "used_ahead": sorted(position.used_ahead),
            }
            write_record(folder.staging(), self._policy.plan, progress, run)
            folder.commit_checkpoint(step, self._settings.keep if prune else None, self._policy.shapes.config)

        on_first_rank(commit)
        self._saved_steps, self._saving = step, False

    def save_after(self, error: Exception, make_room: Callable[[], None]) -> None:
        """Saves the finished steps, unless an update was under way or a rank is gone. Notes the outcome.

        A save first runs the model, for which `make_room` takes the GPU back from any server.
        """
        whole = self._trainer.updates_begun == self._updates_of_whole_steps and not self._saving
        unsaved = self._settings.save and self.progress.steps > self._saved_steps
        if unsaved and self._vote.all_agree(whole):
            try:
                with without_time_limit():
                    with suppress(RunError):  # a server's failure may be the very error
                        make_room()
                    self.save(prune=False)
            except (RunError, torch.OutOfMemoryError) as second:  # a hung server keeps its memory
                error.add_note(str(second))
        if self._saved_steps:
            path = self._folder.path
            error.add_note(f"Step {self._saved_steps} is saved. Continue with --resume --out {path}.")
        else:
            error.add_note("Nothing was saved.")

    def save_starting_policy(self, chunks: list[Any]) -> None:
        if self._settings.save:
            folder = self._folder
            on_first_rank(folder.clear_staging)
            save_state(folder.staging(), chunks)
            on_first_rank(lambda: folder.commit(folder.starting_policy, self._policy.shapes.config))
