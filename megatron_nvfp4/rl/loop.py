"""The run from start to end: build, then sync, sample and learn until the steps are done."""

import os
import resource
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from megatron_nvfp4.checkpoints.record import read_record, write_record
from megatron_nvfp4.errors import Diverged, InputError, RunError, Stopped
from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.rl.engines import connect_sampler
from megatron_nvfp4.rl.learner import grpo, policies
from megatron_nvfp4.rl.learner.mismatch import mismatch_metrics
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import Passes
from megatron_nvfp4.rl.output.checkpoint_folder import Resumption
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.output.outcomes import outcome_metrics, transcripts
from megatron_nvfp4.rl.output.plot import plot_metrics
from megatron_nvfp4.rl.output.step_lines import append_lines
from megatron_nvfp4.rl.output.trackers import Log, tracking
from megatron_nvfp4.rl.rollouts import Outcome, RolloutQueue
from megatron_nvfp4.rl.schedule import Schedule, now
from megatron_nvfp4.rl.setup.preflight import cautions
from megatron_nvfp4.rl.setup.run import Run
from megatron_nvfp4.rl.stop_signals import StopRequest, deferred_stop
from megatron_nvfp4.targets.engine import NCCL_VARIABLES
from megatron_nvfp4.tasks.reward_pool import Failure, RewardPool
from megatron_nvfp4.trainer.checkpoint import load_state, save_state
from megatron_nvfp4.trainer.ranks import RollCall, gather_from_all, megatron_ranks, on_first_rank

# Below this many parameters a second CPU thread gains little, and on a busy machine it costs a lot.
_SMALL_MODEL = 5_000_000


@dataclass
class Progress:
    """How far the run has come. Every random draw follows from this and the seed."""

    steps: int = 0
    problems: int = 0
    weight_version: int = 0


def limit_threads(run: Run) -> None:
    if not torch.cuda.is_available() and run.shapes.parameters < _SMALL_MODEL:
        torch.set_num_threads(1)


def train(run: Run, quiet: bool = False) -> None:
    """`quiet` shows the progress alone."""
    limit_threads(run)
    if run.config.engine.kind == "sglang":
        os.environ.update(NCCL_VARIABLES | os.environ)  # NCCL reads them once, as its first group forms
    with megatron_ranks(run.config.parallel, run.config.seed), ExitStack() as stack:
        run = replace(run, folder=gather_from_all(run.folder)[0])  # a default name holds the time
        on_first_rank(lambda: _claim_folder(run, stack))  # before any engine hears from us
        loop = Loop(run, quiet)
        stack.enter_context(closing(loop))
        config, recipe, done = run.config, run.plan.recipe, loop.progress.steps
        on_first_rank(loop.begin_folder)
        # The job's variables may hold keys.
        described = config.model_dump(exclude={"job"}) | {"recipe": recipe.to_yaml()}
        trackers = tracking(config.tracking, run.folder, recipe.name, described, done)
        logs: list[Log] = [run.folder.log]
        on_first_rank(lambda: logs.append(stack.enter_context(trackers)))
        loop.finish(logs)


def _claim_folder(run: Run, stack: ExitStack) -> None:
    stack.enter_context(run.folder.locked())
    run.folder.check(run.resume)
    if run.folder.latest_checkpoint() != run.own_checkpoint:
        raise InputError(f"Another run saved to {run.folder.path} while this one started. Start it again.")
    run.folder.clear_engine_weights()


class Loop:
    def __init__(self, run: Run, quiet: bool = False) -> None:
        self.run, config = run, run.config
        self.display = Display(shown=dist.get_rank() == 0, notices=not quiet)
        self.progress = Progress()
        for caution in cautions(run):
            self.display.warn(caution)
        if run.bitwise or run.why_not_bitwise:
            self.display.say(f"Bitwise mode is {'on.' if run.bitwise else f'off. {run.why_not_bitwise}'}")
        self._rewards = RewardPool(run.reward, config.scoring)  # it forks, so before there is a model
        self._transcripts: list[dict[str, Any]] = []
        try:
            with policies.compiling_kernels(run):
                self._build(quiet)
        except BaseException:
            self._rewards.close()  # its processes share the lock on the run's folder
            raise

    def _build(self, quiet: bool) -> None:
        run, config = self.run, self.run.config
        chunks = policies.unfilled_policy(run, quiet)
        if run.own_checkpoint is None:
            policies.fill_starting_weights(chunks, run, self.display)
        self.trainer = Trainer(
            chunks, config.optimizer, run.architecture.vocab_size, config.rollout.temperature
        )
        self.reference = self._starting_policy(chunks) if config.objective.kl_coefficient else None
        self._resumption = None if run.own_checkpoint is None else self._resume()
        self._saved_steps, self._updates_of_whole_steps = self.progress.steps, 0
        self._saving, self._roll_call = False, RollCall()
        self.sampler, self.sync = connect_sampler(
            run, self.trainer.chunks, self.progress.weight_version, self.display
        )
        self._queue = RolloutQueue(
            self.sampler,
            run.task,
            self._rewards,
            config.rollout,
            seed=config.seed,
            first_problem=self.progress.problems,
            in_background=config.asynchronous.max_staleness > 0,
        )
        passes = self.trainer.passes
        then = policies.frozen_policy(run, passes) if config.asynchronous.keeps_sampled_policy else None
        prepare = partial(grpo.TrainingBatch.of, config=config)
        self.schedule = Schedule(
            config.asynchronous, config.steps, self.sync, self._queue, prepare, passes, then
        )
        self._skipped_in_a_row = 0

    def step(self) -> dict[str, Any]:
        config, done, started = self.run.config, self.progress.steps, now()
        training_batch, on_the_way = self.schedule.next_batch(done)
        lr_factor = min(1.0, (done + 1) / max(config.optimizer.warmup_steps, 1))
        learned = grpo.learn(self.trainer, self.reference, training_batch, config.objective, lr_factor)
        drawn = training_batch.rollouts.drawn
        staleness = done - training_batch.rollouts.weights.steps
        separable = not staleness or config.asynchronous.separate_mismatch
        mismatch = mismatch_metrics(
            training_batch.batches, config.objective, separable, self.reference is not None
        )
        self.progress = Progress(done + 1, self.schedule.first_untrained_problem, self.sync.version)
        self._updates_of_whole_steps = self.trainer.updates_begun
        seconds = now() - started
        metrics = {
            "step": self.progress.steps,
            **self._describe(drawn, "train"),
            **learned,
            "sampled_groups": len(drawn) // config.rollout.samples_per_prompt,
            "lr": config.optimizer.lr * lr_factor,
            **mismatch,
            "weight_version": training_batch.rollouts.weights.version,
            "staleness": staleness,
            "peak_memory_bytes": _peak_memory(),
            **on_the_way,
            "sample_seconds": training_batch.rollouts.seconds,
            "train_seconds": seconds - on_the_way["sync_seconds"] - on_the_way["wait_seconds"],
            "step_seconds": seconds,
        }
        return metrics | {
            name: round(value, 4) for name, value in metrics.items() if name.endswith("_seconds")
        }

    def evaluate(self) -> dict[str, Any]:
        """On the held-out prompts, with the weights that the last step left."""
        run, settings, started = self.run, self.run.config.evaluation, now()
        assert run.held_out is not None
        sampling = run.config.rollout.sampling(run.task.tokenizer.stop_tokens)
        sampling = replace(
            sampling, temperature=settings.temperature or sampling.temperature, return_routes=False
        )
        weights = self.schedule.current_weights(self.progress.steps)
        outcomes = self._queue.sample_aside(
            run.held_out.problems, settings.samples_per_prompt, sampling, weights
        )
        return self._describe(outcomes, "evaluation") | {"eval_seconds": round(now() - started, 4)}

    def close(self) -> None:
        self._rewards.close()
        self._queue.close()
        self.sync.close()

    def finish(self, logs: list[Log]) -> None:
        config, folder = self.run.config, self.run.folder
        if self.reference is not None and self.run.own_checkpoint is None and config.checkpoints.save:
            on_first_rank(folder.clear_staging)
            save_state(folder.staging(), self.reference.chunks)
            on_first_rank(lambda: folder.commit(folder.starting_policy, self.run.shapes.config))
        with deferred_stop(self.sampler.cancelled, self._rewards.cancelled) as stop_requested:
            try:
                self._take_steps(logs, stop_requested)
            except Diverged:
                raise  # these weights are not the ones to go on from
            except Exception as error:
                self._save_after(error)
                raise
        on_first_rank(self._summarize)

    def begin_folder(self) -> None:
        """On the first rank, once nothing can refuse the run any more."""
        run = self.run
        if self._resumption is not None:
            run.folder.checkpoints.settle(self._resumption)
        elif run.folder.metrics.exists() and run.folder.metrics.stat().st_size:
            self.display.warn(f"{run.folder.path} has saved no checkpoint, so the run starts over.")
        run.folder.begin(run.config, run.plan.recipe, self.progress.steps)

    def _take_steps(self, logs: list[Log], stop_requested: StopRequest) -> None:
        config = self.run.config
        for _ in self.display.track(range(self.progress.steps, config.steps), "RL"):
            metrics, done = self.step(), self.progress.steps
            try:
                if self.run.held_out is not None and done % config.evaluation.every == 0:
                    metrics |= self.evaluate()
            except RunError:  # the step itself is whole, and will be saved
                self._report(metrics, logs)
                raise
            self._report(metrics, logs)
            if any(gather_from_all(stop_requested.is_set())) and done < config.steps:
                self._save(config.checkpoints.keep)
                raise Stopped(f"Stopped by a signal after step {done} of {config.steps}.")
            if done == config.steps or done % config.checkpoints.every == 0:
                self._save(config.checkpoints.keep)

    def _save_after(self, error: Exception) -> None:
        """Saves the finished steps, unless an update was under way or a rank is gone. Notes the outcome."""
        sound = self.trainer.updates_begun == self._updates_of_whole_steps and not self._saving
        unsaved = self.run.config.checkpoints.save and self.progress.steps > self._saved_steps
        if unsaved and self._roll_call.all_agree(sound):
            try:
                self._save(keep=None)
            except RunError as second:
                error.add_note(str(second))
        if self._saved_steps:
            path = self.run.folder.path
            error.add_note(f"Step {self._saved_steps} is saved. Continue with --resume --out {path}.")
        else:
            error.add_note("Nothing was saved.")

    def _resume(self) -> Resumption:
        checkpoints, trainer = self.run.folder.checkpoints, self.trainer
        resumption = checkpoints.resume(lambda path: load_state(path, trainer.chunks, trainer.optimizer))
        assert resumption is not None
        record = read_record(resumption.checkpoint)
        if record is None or record.progress.keys() != asdict(self.progress).keys():
            raise InputError(
                f"{resumption.checkpoint} was not written by `train`. Start from it with `load`."
            )
        self.progress = Progress(**record.progress)
        if checkpoints.marked_step() is None:
            self.display.warn(f"{checkpoints.marker} is missing or names no checkpoint. Taking the newest.")
        for fault in resumption.damaged.values():
            self.display.warn(f"{fault} Falling back to {resumption.checkpoint.name}.")
        self.display.say(f"Resuming after step {self.progress.steps}.")
        return resumption

    def _starting_policy(self, chunks: list[Any]) -> Passes:
        frozen = policies.frozen_policy(self.run, self.trainer.passes)
        if self.run.own_checkpoint is None:
            policies.copy_weights(chunks, frozen.chunks)
        else:
            load_state(self.run.folder.starting_policy, frozen.chunks)
        return replace(frozen, replays_routing=False)  # the penalty covers changes of routing too

    def _describe(self, outcomes: list[Outcome], kind: str) -> dict[str, Any]:
        """Their metrics. Keeps a few transcripts for the step's report."""
        step, count = self.progress.steps, self.run.config.tracking.transcripts
        self._transcripts += transcripts(outcomes, count, self.run.task.tokenizer, step=step, kind=kind)
        if reasons := [outcome.score.reason for outcome in outcomes if isinstance(outcome.score, Failure)]:
            self.display.warn(
                f"Step {step}: left out {len(reasons)} of {len(outcomes)} samples. {reasons[0]}"
            )
        return outcome_metrics(outcomes, "eval_" if kind == "evaluation" else "")

    def _report(self, metrics: dict[str, Any], logs: list[Log]) -> None:
        def write() -> None:
            for log in logs:
                log(metrics)
            if self._transcripts:
                append_lines(self.run.folder.transcripts, self._transcripts)

        on_first_rank(write)
        self._transcripts = []
        if "eval_reward" in metrics:
            self.display.say(
                f"Step {metrics['step']}: reward {metrics['eval_reward']:.3f} on the held-out prompts."
            )
        self.display.status = f"reward {metrics['reward']:.3f}, logprob gap {metrics['logprob_gap']:.4f}"
        if self.run.bitwise and metrics["quantization_gap"] not in (0, None):
            raise RunError(
                f"Step {metrics['step']}: bitwise is set, but on the same weights the trainer's logprobs "
                f"differ from the sampler's, by {metrics['quantization_gap']:.3g} a token. Give both the "
                "same kind of device and the same version of this package, or turn bitwise off."
            )
        if metrics["skipped_updates"]:
            self.display.warn(
                f"Step {metrics['step']}: the loss or gradient is not finite, so the update was skipped."
            )
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if metrics["grad_norm"] is None else 0
        if self._skipped_in_a_row >= self.run.config.optimizer.max_skipped_steps:
            raise Diverged(
                f"The loss or gradient was not finite for {self._skipped_in_a_row} steps in a row. Lower "
                "optimizer.lr."
            )

    def _save(self, keep: int | None) -> None:
        if not self.run.config.checkpoints.save:
            return
        folder, step, self._saving = self.run.folder, self.progress.steps, True
        on_first_rank(folder.clear_staging)
        save_state(folder.staging(), self.trainer.chunks, self.trainer.optimizer, step)

        def commit() -> None:
            write_record(folder.staging(), self.run.plan, asdict(self.progress))
            folder.commit_checkpoint(step, keep, self.run.shapes.config)

        on_first_rank(commit)
        self._saved_steps, self._saving = step, False

    def _summarize(self) -> None:
        folder = self.run.folder
        metrics = folder.read_metrics()
        write_atomically(folder.plot, plot_metrics(metrics, self.run.plan.recipe.name))
        if fifth := len(metrics) // 5:
            first, last = (
                sum(line["reward"] for line in part) / fifth for part in (metrics[:fifth], metrics[-fifth:])
            )
            self.display.say(
                f"Mean reward: {first:.3f} over the first fifth of the steps, {last:.3f} over the last."
            )
        if not any(line["groups_with_signal"] for line in metrics):
            self.display.warn(
                "all samples of each prompt got the same reward, so there was nothing to learn "
                f"from. {self.run.remedy_for_no_signal}"
            )
        self.display.say(f"Wrote {folder.metrics} and {folder.plot.name}.")


def _peak_memory() -> int:
    """Of this rank so far: on its GPU, or resident on the host where it has none."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
