"""Does whatever an ablation's folder still lacks, in one process, one run after another."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from megatron_nvfp4.errors import Diverged, RunError, Stopped
from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.rl import loop
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.preflight import prepare_run
from megatron_nvfp4.rl.setup.run import Run
from megatron_nvfp4.rl.stop_signals import deferred_stop
from megatron_nvfp4.study.ablate.design import REFERENCE, Arm, Design
from megatron_nvfp4.study.ablate.gradients import ReferenceGradient, for_one_gradient
from megatron_nvfp4.study.ablate.report import write_report
from megatron_nvfp4.study.ablate.start import Start, common_start
from megatron_nvfp4.study.ablate.summary import SpikeRule, summarize
from megatron_nvfp4.trainer.ranks import (
    free_memory,
    gather_from_all,
    megatron_ranks,
    on_first_rank,
    process_group,
)


def run_ablation(design: Design, spikes: SpikeRule) -> dict[str, Any] | None:
    """Returns the report on the first rank. However it ends, the report covers the runs that ended."""
    first = prepare_run(design.config.model_copy(update={"recipe": REFERENCE}), design.unused_folder)
    loop.limit_threads(first)
    with process_group(), ExitStack() as stack:
        display = Display(shown=dist.get_rank() == 0)
        gather_from_all(None)  # every rank has checked the folder before one writes to it
        on_first_rank(lambda: stack.enter_context(RunFolder(design.folder).locked()))
        on_first_rank(design.write)
        start = cache(partial(common_start, design, first, display))  # a finished ablation needs none
        _measure_gradients(design, start, display)
        try:
            _train_all(design, start, display)
        except Stopped:
            raise RunError(
                f"Stopped by a signal. {design.folder / 'report.md'} covers the runs that ended; "
                "the same command goes on from there."
            ) from None
        finally:
            report = summarize(design, spikes) if dist.get_rank() == 0 else None
            if report is not None:
                write_report(design.folder, report)
        return report


def _measure_gradients(design: Design, start: Callable[[], Start], display: Display) -> None:
    def run_of(arm: Arm) -> Run:
        return start().run(arm, design.unused_folder, **for_one_gradient(design.config))

    missing = gather_from_all([not arm.gradient_file.exists() for arm in design.arms])[0]
    arms = [arm for arm, is_missing in zip(design.arms, missing, strict=True) if is_missing]
    if not arms:
        return
    first = run_of(design.arms[0])  # outside the ranks below, since the start sets up its own
    with megatron_ranks(design.config.parallel, design.config.seed):
        free_memory()
        reference = ReferenceGradient(first)
        if reference.is_zero:
            display.say(
                "warning: in the first batch, all samples of each prompt got the same reward, so there "
                f"is no gradient to compare. {first.remedy_for_no_signal}"
            )
        for index in display.track(range(len(arms)), "Gradients"):
            angles = reference.angles(run_of(arms[index]))
            on_first_rank(partial(angles.write, arms[index].gradient_file))


def _train_all(design: Design, start: Callable[[], Start], display: Display) -> None:
    """Seed by seed, so that a stopped ablation still compares like with like."""
    runs = [(arm, seed) for seed in design.seeds for arm in design.arms]
    with deferred_stop() as stop_requested:
        for number, (arm, seed) in enumerate(runs, 1):
            ended, stopping = zip(
                *gather_from_all((design.has_ended(arm, seed), stop_requested.is_set())), strict=True
            )
            if ended[0]:
                continue
            if any(stopping):
                raise Stopped
            display.say(f"Run {number} of {len(runs)}: {arm.name}, seed {seed}.")
            run = start().run(arm, arm.run_folder(seed).path, seed=seed)
            free_memory()
            if torch.cuda.is_available():
                torch.cuda.reset_peak_memory_stats()
            try:
                loop.train(run, quiet=True)
            except Diverged as error:
                display.say(f"It diverged, which the report will count: {error}")
                on_first_rank(partial(write_atomically, arm.divergence_file(seed), f"{error}\n"))
