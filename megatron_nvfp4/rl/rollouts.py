"""Has the sampler work ahead of the trainer, on batches that come back in the order they were asked for."""

import time
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched

import torch
import torch.distributed as dist

from megatron_nvfp4.errors import RunError, Stopped
from megatron_nvfp4.rl.engines import Sampler
from megatron_nvfp4.rl.setup.config import Rollout
from megatron_nvfp4.sampler.types import Request, Sample, SamplingParams
from megatron_nvfp4.tasks.problems import Problem, PromptsTask
from megatron_nvfp4.tasks.reward_pool import Answer, Failure, RewardPool
from megatron_nvfp4.tasks.rewards import Score
from megatron_nvfp4.tasks.sorting import SortingTask
from megatron_nvfp4.trainer.ranks import current_device, on_every_rank


@dataclass(frozen=True)
class Weights:
    """Which weights the sampler holds: the sync's version, and the RL steps that the trainer had taken."""

    version: int
    steps: int


@dataclass(frozen=True)
class Outcome:
    sample: Sample
    label: str
    truncated: bool
    score: Score | Failure

    @property
    def reward(self) -> float | None:
        return self.score.total if isinstance(self.score, Score) else None


@dataclass(frozen=True)
class Rollouts:
    """A whole step's samples, group after group. Every rank holds all of them."""

    outcomes: list[Outcome]
    """Those to learn from."""
    drawn: list[Outcome]
    """With the groups that dynamic sampling left out."""
    weights: Weights
    first_problem: int
    seconds: float


@dataclass(frozen=True)
class _Order:
    """One rank's share of some groups."""

    problems: list[Problem]
    sampling: SamplingParams
    weights: Weights
    drawn: Future[tuple[list[Sample], float]]


class RolloutQueue:
    """Each rank samples and scores an equal share of a batch, so all of them must call this together."""

    def __init__(
        self,
        sampler: Sampler,
        task: PromptsTask | SortingTask,
        rewards: RewardPool,
        settings: Rollout,
        *,
        seed: int,
        first_problem: int,
        in_background: bool,
    ) -> None:
        self._sampler, self._task, self._rewards, self._settings = sampler, task, rewards, settings
        self._seed, self._next_problem = seed, first_problem
        self._orders: deque[tuple[int, _Order]] = deque()
        self._finished: deque[Rollouts] = deque()
        self._device = current_device()
        self._worker = ThreadPoolExecutor(1, "sampler") if in_background else None
        self.waited_seconds = 0.0

    def __len__(self) -> int:
        return len(self._finished) + len(self._orders)

    @property
    def first_untaken_problem(self) -> int:
        if self._finished:
            return self._finished[0].first_problem
        return self._orders[0][0] if self._orders else self._next_problem

    def order(self, weights: Weights) -> None:
        """Asks for the next batch. The sampler's weights must stay as they are until it is drawn."""
        self._orders.append((self._next_problem, self._order_next_problems(weights)))

    def wait_until_idle(self) -> None:
        """Until no rank's sampler is at work, since one rank's sync reaches the servers of all."""
        while self._orders and self._settings.dynamic_sampling:  # further rounds need these weights
            self._finished.append(self._finish(*self._orders.popleft()))
        if self._orders:
            with self._waiting():
                on_every_rank(lambda: [order.drawn.result()[1] for _, order in self._orders])

    def take(self) -> Rollouts:
        """The oldest batch."""
        return self._finished.popleft() if self._finished else self._finish(*self._orders.popleft())

    def sample_aside(
        self, problems: list[Problem], repeats: int, sampling: SamplingParams, weights: Weights
    ) -> list[Outcome]:
        """For an evaluation, which leaves the training data's position and random draws alone."""
        named = {f"held out {number}": problem for number, problem in enumerate(problems)}
        return self._collect(self._order(named, repeats, sampling, weights))[0]

    def close(self) -> None:
        """Abandons what is not drawn yet."""
        if self._worker is not None:
            self._sampler.cancelled.set()
            self._worker.shutdown(cancel_futures=True)

    def _finish(self, first_problem: int, order: _Order) -> Rollouts:
        """Dynamic sampling draws more groups until enough of them have rewards that differ."""
        settings = self._settings
        drawn: list[Outcome] = []
        seconds = 0.0
        for rounds in range(1, settings.max_sampling_rounds + 1):
            outcomes, taken = self._collect(order)
            kept = drawn = [*drawn, *outcomes]
            seconds += taken
            if not settings.dynamic_sampling:
                break
            groups = sorted(batched(drawn, settings.samples_per_prompt), key=_has_signal, reverse=True)
            kept = [outcome for group in groups[: settings.prompts_per_step] for outcome in group]
            if _has_signal(groups[settings.prompts_per_step - 1]) or rounds == settings.max_sampling_rounds:
                break
            order = self._order_next_problems(order.weights)
        return Rollouts(kept, drawn, order.weights, first_problem, seconds)

    def _order_next_problems(self, weights: Weights) -> _Order:
        settings, first = self._settings, self._next_problem
        self._next_problem += settings.prompts_per_step
        problems = {str(number): self._task.problem(number) for number in range(first, self._next_problem)}
        sampling = settings.sampling(self._task.tokenizer.stop_tokens)
        return self._order(problems, settings.samples_per_prompt, sampling, weights)

    def _order(
        self, problems: dict[str, Problem], repeats: int, sampling: SamplingParams, weights: Weights
    ) -> _Order:
        """A problem's name seeds its samples."""
        draws = [(name, repeat) for name in problems for repeat in range(repeats)]
        rank, ranks = dist.get_rank(), dist.get_world_size()
        own = draws[len(draws) * rank // ranks : len(draws) * (rank + 1) // ranks]
        requests = [
            Request(problems[name].tokens, zlib.crc32(f"{self._seed} {name} {repeat}".encode()))
            for name, repeat in own
        ]
        drawn = self._worker.submit(self._draw, requests, sampling) if self._worker else Future()
        if self._worker is None:
            with self._waiting():
                try:
                    drawn.set_result(self._draw(requests, sampling))
                except RunError as error:  # for `_collect` to raise on every rank
                    drawn.set_exception(error)
        return _Order([problems[name] for name, _ in own], sampling, weights, drawn)

    def _collect(self, order: _Order) -> tuple[list[Outcome], float]:
        """All ranks' outcomes, and how long the slowest took to draw its own."""
        with self._waiting():
            seconds = max(on_every_rank(lambda: order.drawn.result()[1]))
        outcomes = [outcome for share in on_every_rank(lambda: self._score(order)) for outcome in share]
        if others := {outcome.sample.weight_version for outcome in outcomes} - {order.weights.version}:
            raise RunError(
                f"The sampler answered with weight version {others.pop()}, not {order.weights.version}."
            )
        if all(isinstance(outcome.score, Failure) for outcome in outcomes):
            reason = getattr(outcomes[0].score, "reason", "")
            raise RunError(f"The reward failed on every sample of a batch. {reason}")
        return outcomes, seconds

    def _score(self, order: _Order) -> list[Outcome]:
        samples, decode = order.drawn.result()[0], self._task.tokenizer.decode
        answers = [
            Answer(decode(sample.response), problem.label, problem.row, _is_cut_off(sample, order.sampling))
            for sample, problem in zip(samples, order.problems, strict=True)
        ]
        return [
            Outcome(sample, answer.label, answer.truncated, score)
            for sample, answer, score in zip(samples, answers, self._rewards.score(answers), strict=True)
        ]

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.waited_seconds += time.perf_counter() - started

    def _draw(self, requests: list[Request], sampling: SamplingParams) -> tuple[list[Sample], float]:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own
        started = time.perf_counter()
        try:
            samples = self._sampler.generate(requests, sampling) if requests else []
        except CancelledError:
            raise Stopped("Stopped by a signal while sampling.") from None
        return samples, time.perf_counter() - started


def _is_cut_off(sample: Sample, sampling: SamplingParams) -> bool:
    return len(sample.response) >= sampling.max_new_tokens and sample.response[-1] not in sampling.stop_tokens


def _has_signal(group: tuple[Outcome, ...]) -> bool:
    return len({outcome.reward for outcome in group} - {None}) > 1
