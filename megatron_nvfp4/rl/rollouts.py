"""Has the sampler work ahead of the trainer, on batches that come back in the order they were asked for."""

import time
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.rl.engines import Sampler
from megatron_nvfp4.rl.setup.config import Rollout
from megatron_nvfp4.sampler.types import Request, Sample
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.rewards import Reward
from megatron_nvfp4.tasks.sorting import SortingTask
from megatron_nvfp4.trainer.ranks import current_device, on_every_rank


@dataclass(frozen=True)
class Weights:
    """Which weights the sampler holds: the sync's version, and the RL steps that the trainer had taken."""

    version: int
    steps: int


@dataclass(frozen=True)
class Rollouts:
    """A whole step's samples, group after group. Every rank holds all of them."""

    samples: list[Sample]
    rewards: list[float]
    weights: Weights
    seconds: float


@dataclass(frozen=True)
class _Share:
    """One rank's part of a batch."""

    samples: list[Sample]
    seconds: float
    rewards: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class _Order:
    labels: list[str]
    weights: Weights
    drawn: Future[_Share]


class RolloutQueue:
    """Each rank samples and scores an equal share of a batch, so all of them must call this together."""

    def __init__(
        self,
        sampler: Sampler,
        task: PromptsTask | SortingTask,
        reward: Reward,
        settings: Rollout,
        *,
        seed: int,
        first_problem: int,
        in_background: bool,
    ) -> None:
        self._sampler, self._task, self._reward, self._settings = sampler, task, reward, settings
        self._seed, self._next_problem = seed, first_problem
        self._orders: deque[_Order] = deque()
        self._device = current_device()
        self._worker = ThreadPoolExecutor(1, "sampler") if in_background else None
        self.waited_seconds = 0.0

    def __len__(self) -> int:
        return len(self._orders)

    def order(self, weights: Weights) -> None:
        """Asks for the next batch. The sampler's weights must stay as they are until it is drawn."""
        group, total = self._settings.samples_per_prompt, self._settings.samples_per_step
        rank, ranks = dist.get_rank(), dist.get_world_size()
        numbers = [
            divmod(self._next_problem * group + index, group)
            for index in range(total * rank // ranks, total * (rank + 1) // ranks)
        ]
        self._next_problem += self._settings.prompts_per_step
        problems = [self._task.problem(number) for number, _ in numbers]
        requests = [
            Request(problem.tokens, zlib.crc32(f"{self._seed} {number} {repeat}".encode()))
            for problem, (number, repeat) in zip(problems, numbers, strict=True)
        ]
        drawn = self._worker.submit(self._draw, requests) if self._worker else self._draw_now(requests)
        self._orders.append(_Order([problem.label for problem in problems], weights, drawn))

    def wait_until_idle(self) -> None:
        """Until no rank's sampler is at work, since one rank's sync reaches the servers of all."""
        if self._orders:
            with self._waiting():
                on_every_rank(lambda: [order.drawn.result().seconds for order in self._orders])

    def take(self) -> Rollouts:
        """The oldest batch. Rewards are computed here: Math-Verify's timeouts need the main thread."""
        order = self._orders.popleft()
        with self._waiting():
            on_every_rank(lambda: order.drawn.result().seconds)
        shares = on_every_rank(lambda: self._score(order))
        samples = [sample for share in shares for sample in share.samples]
        if others := {sample.weight_version for sample in samples} - {order.weights.version}:
            raise RunError(
                f"The sampler answered with weight version {others.pop()}, not {order.weights.version}."
            )
        rewards = [reward for share in shares for reward in share.rewards]
        return Rollouts(samples, rewards, order.weights, max(share.seconds for share in shares))

    def close(self) -> None:
        """Abandons what is not drawn yet."""
        if self._worker is not None:
            self._sampler.cancelled.set()
            self._worker.shutdown(cancel_futures=True)

    def _score(self, order: _Order) -> _Share:
        share, decode = order.drawn.result(), self._task.tokenizer.decode
        pairs = zip(share.samples, order.labels, strict=True)
        return replace(
            share, rewards=[self._reward(decode(sample.response), label) for sample, label in pairs]
        )

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.waited_seconds += time.perf_counter() - started

    def _draw_now(self, requests: list[Request]) -> Future[_Share]:
        drawn: Future[_Share] = Future()
        with self._waiting():
            try:
                drawn.set_result(self._draw(requests))
            except RunError as error:  # for `take` to raise on every rank
                drawn.set_exception(error)
        return drawn

    def _draw(self, requests: list[Request]) -> _Share:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own
        started = time.perf_counter()
        samples = self._sampler.generate(requests, self._settings.sampling(self._task.tokenizer.stop_tokens))
        return _Share(samples, time.perf_counter() - started)
