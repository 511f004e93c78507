"""The run from start to end: build, then sync, sample and learn until the steps are done."""

import os
import resource
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from megatron_nvfp4.errors import Diverged, InputError, RunError, Stopped
from megatron_nvfp4.rl.checkpointing import Checkpointer, Identity, Progress
from megatron_nvfp4.rl.clock import now
from megatron_nvfp4.rl.colocation import Turns
from megatron_nvfp4.rl.engines import connect_sampler, put_to_sleep, why_servers_are_not_bitwise
from megatron_nvfp4.rl.evaluation import evaluate
from megatron_nvfp4.rl.gap_limit import GapLimit
from megatron_nvfp4.rl.idle_steps import IdleSteps
from megatron_nvfp4.rl.learner import grpo, policies
from megatron_nvfp4.rl.learner.mismatch import mismatch_metrics
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import Passes
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.output.report import Report
from megatron_nvfp4.rl.output.trackers import tracking
from megatron_nvfp4.rl.rollouts import RolloutQueue
from megatron_nvfp4.rl.sampling import ScoredSampler
from megatron_nvfp4.rl.schedule import Schedule
from megatron_nvfp4.rl.setup.bitwise import unless_it_began_so
from megatron_nvfp4.rl.setup.preflight import cautions, notices
from megatron_nvfp4.rl.setup.run import Run
from megatron_nvfp4.rl.stop_signals import StopRequest, deferred_stop
from megatron_nvfp4.rl.watchdog import Watchdog
from megatron_nvfp4.targets.engine import NCCL_VARIABLES, NO_NVLINK, lacks_nvlink
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.reward_pool import RewardPool
from megatron_nvfp4.trainer.checkpoint import load_state
from megatron_nvfp4.trainer.failures import report_failure
from megatron_nvfp4.trainer.ranks import gather_from_all, megatron_ranks, on_first_rank

# Below this many parameters a second CPU thread gains little, and on a busy machine it costs a lot.
_SMALL_MODEL = 5_000_000


def limit_threads(run: Run) -> None:
    if not torch.cuda.is_available() and run.shapes.parameters < _SMALL_MODEL:
        torch.set_num_threads(1)


def train(run: Run, quiet: bool = False) -> None:
    """`quiet` shows the progress alone."""
    limit_threads(run)
    if run.config.engine.kind != "builtin":
        os.environ.update(NCCL_VARIABLES | os.environ)  # NCCL reads them once, as its first group forms
    with megatron_ranks(run.config.parallel, run.config.seed), ExitStack() as stack:
        run = replace(run, folder=gather_from_all(run.folder)[0])  # a default name holds the time
        on_first_rank(lambda: _claim_folder(run, stack))  # before any engine hears from us
        run = _without_bitwise_unless_served(run)
        loop = Loop(run, quiet)
        stack.enter_context(closing(loop))
        config, recipe, done = run.config, run.plan.recipe, loop.progress.steps
        on_first_rank(loop.begin_folder)
        # The job's variables may hold keys.
        described = config.model_dump(exclude={"job"}) | {"recipe": recipe.to_yaml()}
        trackers = tracking(config.tracking, run.folder, recipe.name, described, done)
        on_first_rank(lambda: loop.report.logs.append(stack.enter_context(trackers)))
        loop.finish()


def _without_bitwise_unless_served(run: Run) -> Run:
    """Under `auto`, servers that were started without the mode decide, before the model is built."""
    config = run.config
    if config.bitwise != "auto" or config.engine.kind == "builtin":
        return run
    if (reason := why_servers_are_not_bitwise(config.engine)) is None:
        return run
    reason = unless_it_began_so(reason, run.saved.config if run.saved else None)
    return replace(run, config=config.model_copy(update={"bitwise": False}), why_not_bitwise=reason)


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
        for caution in cautions(run):
            self.display.warn(caution)
        if torch.cuda.is_available() and lacks_nvlink(torch.cuda.get_device_name(), os.environ):
            self.display.warn(NO_NVLINK)
        for notice in notices(run):
            self.display.say(notice)
        self._rewards = RewardPool(run.reward, config.scoring)  # it forks, so before there is a model
        self.report = Report(config.tracking, run.folder, run.task.tokenizer, self.display)
        self._watchdog = Watchdog(config.optimizer, run.bitwise)
        self._idle_steps = IdleSteps(config.optimizer.max_idle_steps, config.objective, not config.prompts)
        try:
            with policies.compiling_kernels(run.policy):
                self._build(quiet)
        except BaseException as error:
            report_failure(error)
            self._rewards.close()  # its processes share the lock on the run's folder
            raise

    @property
    def progress(self) -> Progress:
        return self._checkpointer.progress

    def _build(self, quiet: bool) -> None:
        run, config, policy = self.run, self.run.config, self.run.policy
        if config.engine.colocate:
            on_first_rank(lambda: put_to_sleep(config.engine))  # to make room for the model
        chunks = policies.unfilled_policy(policy, quiet)
        if run.own_checkpoint is None:
            policies.fill_starting_weights(chunks, policy, run.starting_weights, self.display)
        self.trainer = Trainer(
            chunks, config.optimizer, run.architecture.vocab_size, config.rollout.temperature
        )
        self.reference = self._starting_policy(chunks) if config.objective.kl_coefficient else None
        settings = config.model_dump(mode="json", exclude={"job"})
        identity = Identity(settings, run.fingerprints, run.saved_fingerprints)
        self._checkpointer = Checkpointer(
            config.checkpoints, run.folder, policy, identity, self.trainer, self.display
        )
        if run.own_checkpoint is not None:
            self._checkpointer.resume(len(run.task.problems) if isinstance(run.task, PromptsTask) else 1)
        version, disk_folder = self.progress.weight_version, run.folder.engine_weights
        longest = max(task.longest for task in (run.task, run.held_out) if task is not None)
        lengths = longest, config.rollout.max_new_tokens
        self.sampler, self.sync = connect_sampler(
            config.engine, policy, self.trainer.chunks, version, disk_folder, self.display, lengths
        )
        self._turns = Turns(config.engine.colocate, self.trainer.chunks, self.sync)
        in_background = config.asynchronous.max_staleness > 0 or config.engine.kind != "builtin"
        self._scored = ScoredSampler(
            self.sampler, run.task.tokenizer, self._rewards, config.seed, in_background
        )
        queue = RolloutQueue(self._scored, run.task, config.rollout, self.progress.position)
        passes = self.trainer.passes
        then = policies.frozen_policy(policy, passes) if config.asynchronous.keeps_sampled_policy else None
        batching = grpo.Batching(config.rollout, config.objective, config.optimizer, config.parallel)
        self.schedule = Schedule(
            config.asynchronous, config.steps, self.sync, queue, batching.prepare, passes, then, self._turns
        )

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
        position = self.progress.position.after(training_batch.rollouts.problems)
        progress = Progress(done + 1, position, self.sync.version)
        self._checkpointer.step_finished(progress, training_batch.updates[-1], learned["grad_norm"] is None)
        seconds = now() - started
        metrics = {
            "step": progress.steps,
            **self.report.describe(drawn, progress.steps, "train"),
            **learned,
            "sampled_groups": len(drawn) // config.rollout.samples_per_prompt,
            "lr": config.optimizer.lr * lr_factor,
            **mismatch,
            "weight_version": training_batch.rollouts.weights.version,
            "staleness": staleness,
            "peak_memory_bytes": _peak_memory(),
            **on_the_way,
            "sample_seconds": training_batch.rollouts.seconds,
            "train_seconds": seconds - sum(on_the_way[name] for name in on_the_way if "seconds" in name),
            "step_seconds": seconds,
        }
        return metrics | {
            name: round(value, 4) for name, value in metrics.items() if name.endswith("_seconds")
        }

    def evaluate(self) -> dict[str, Any]:
        """On the held-out prompts, with the weights that the last step left, or the starting ones."""
        held_out, config, done, started = self.run.held_out, self.run.config, self.progress.steps, now()
        assert held_out is not None
        version = self.schedule.current_weights(done).version
        with self._turns.of_the_engines():
            outcomes = evaluate(self._scored, held_out, config.evaluation, config.rollout, version)
        metrics = self.report.describe(outcomes, done, "evaluation" if done else "start")
        return metrics | {"eval_seconds" if done else "eval_start_seconds": round(now() - started, 4)}

    def close(self) -> None:
        self._rewards.close()
        self._scored.close()
        self.sync.close()

    def finish(self) -> None:
        run, engine, first_version = self.run, self.run.config.engine, self.sync.version
        earlier = run.folder.read_metrics() if self.progress.steps and dist.get_rank() == 0 else []
        growth = None if engine.kind == "builtin" else engine.max_gap_growth
        self._gap_limit = GapLimit(growth, gather_from_all(earlier)[0])
        if self.reference is not None and run.own_checkpoint is None:
            self._checkpointer.save_starting_policy(self.reference.chunks)
        with deferred_stop(self.sampler.cancelled, self._rewards.cancelled) as stop_requested:
            try:
                self._take_steps(stop_requested)
            except Diverged:
                raise  # these weights are not the ones to go on from
            except Exception as error:
                report_failure(error)
                self._checkpointer.save_after(error, self._turns.take_back)
                raise
        if self.sync.version > first_version:
            self._turns.hand_over()  # or the servers would stay asleep
        on_first_rank(lambda: self.report.summarize(run.plan.recipe.name, run.remedy_for_no_signal))

    def begin_folder(self) -> None:
        """On the first rank, once nothing can refuse the run any more."""
        run, resumption = self.run, self._checkpointer.resumption
        if resumption is not None:
            run.folder.checkpoints.settle(resumption)
        elif run.folder.metrics.exists() and run.folder.metrics.stat().st_size:
            self.display.warn(f"{run.folder.path} has saved no checkpoint, so the run starts over.")
        run.folder.begin(run.config, run.plan.recipe, self.progress.steps, run.command_line)

    def _take_steps(self, stop_requested: StopRequest) -> None:
        config = self.run.config
        for _ in self.display.track(range(self.progress.steps, config.steps), "RL"):
            start = self.evaluate() if self.run.held_out is not None and not self.progress.steps else {}
            metrics, done = self.step() | start, self.progress.steps
            try:
                if self.run.held_out is not None and done % config.evaluation.every == 0:
                    metrics |= self.evaluate()
            except RunError:  # the step itself is whole, and will be saved
                self._record(metrics)
                raise
            self._record(metrics)
            if any(gather_from_all(stop_requested.is_set())) and done < config.steps:
                self._checkpointer.save()
                raise Stopped(f"Stopped by a signal after step {done} of {config.steps}.")
            if done == config.steps or done % config.checkpoints.every == 0:
                self._checkpointer.save()

    def _record(self, metrics: dict[str, Any]) -> None:
        self.report.write_step(metrics)
        self._gap_limit.check(metrics)
        self._watchdog.check(metrics)
        self._idle_steps.check(metrics, is_last=metrics["step"] == self.run.config.steps)

    def _starting_policy(self, chunks: list[Any]) -> Passes:
        frozen = policies.frozen_policy(self.run.policy, self.trainer.passes)
        if self.run.own_checkpoint is None:
            policies.copy_weights(chunks, frozen.chunks)
        else:
            load_state(self.run.folder.starting_policy, frozen.chunks)
        return replace(frozen, replays_routing=False)  # the penalty covers changes of routing too


def _peak_memory() -> int:
    """Of this rank so far: on its GPU, or resident on the host where it has none."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
