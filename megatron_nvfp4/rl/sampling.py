"""Draws responses to problems and scores them. Each rank takes an equal share, so all call this together."""

import math
import threading
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist

from megatron_nvfp4.errors import RunError, Stopped
from megatron_nvfp4.sampler.types import Request, Sample, SamplingParams
from megatron_nvfp4.tasks.problems import Problem
from megatron_nvfp4.tasks.reward_pool import Answer, Failure, RewardPool
from megatron_nvfp4.tasks.rewards import Score
from megatron_nvfp4.tasks.tokenizers import Tokenizer
from megatron_nvfp4.trainer.ranks import current_device, on_every_rank

_SECONDS_BETWEEN_LOOKS = 1


class Sampler(Protocol):
    cancelled: threading.Event

    def generate(self, requests: list[Request], settings: SamplingParams) -> list[Sample]: ...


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
class Order:
    """One rank's share of some groups."""

    problems: list[Problem]
    sampling: SamplingParams
    weight_version: int
    drawn: Future[tuple[list[Sample], float]]


class ScoredSampler:
    def __init__(
        self,
        sampler: Sampler,
        tokenizer: Tokenizer,
        rewards: RewardPool,
        seed: int,
        in_background: bool = False,
    ) -> None:
        self._sampler, self._tokenizer, self._rewards, self._seed = sampler, tokenizer, rewards, seed
        self._device = current_device()
        self._worker = ThreadPoolExecutor(1, "sampler") if in_background else None
        self.waited_seconds = 0.0

    def order(
        self, problems: dict[str, Problem], repeats: int, sampling: SamplingParams, weight_version: int
    ) -> Order:
        """A problem's name seeds its samples. The sampler must keep its weights until they are drawn."""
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
                except RunError as error:  # for `wait` to raise on every rank
                    drawn.set_exception(error)
        return Order([problems[name] for name, _ in own], sampling, weight_version, drawn)

    def wait(self, order: Order) -> float:
        """Until every rank has drawn its share, or one has failed. Returns how long the slowest took."""

        def seconds_taken() -> float:
            return order.drawn.result()[1] if wait([order.drawn], _SECONDS_BETWEEN_LOOKS).done else math.inf

        with self._waiting():
            # No rank stays long in a collective, whose timeout may be shorter than the sampler's.
            while math.isinf(slowest := max(on_every_rank(seconds_taken))):
                pass
        return slowest

    def collect(self, order: Order) -> tuple[list[Outcome], float]:
        """All ranks' outcomes, and how long they took to draw."""
        seconds = self.wait(order)
        outcomes = [outcome for share in on_every_rank(lambda: self._score(order)) for outcome in share]
        if others := {outcome.sample.weight_version for outcome in outcomes} - {order.weight_version}:
            raise RunError(
                f"The sampler answered with weight version {others.pop()}, not {order.weight_version}."
            )
        if all(isinstance(outcome.score, Failure) for outcome in outcomes):
            reason = getattr(outcomes[0].score, "reason", "")
            raise RunError(f"The reward failed on every sample of a batch. {reason}")
        return outcomes, seconds

    def close(self) -> None:
        """Abandons what is not drawn yet."""
        if self._worker is not None:
            self._sampler.cancelled.set()
            self._worker.shutdown(cancel_futures=True)

    def _score(self, order: Order) -> list[Outcome]:
        samples, decode = order.drawn.result()[0], self._tokenizer.decode
        answers = [
            Answer(
                decode(sample.response),
                problem.label,
                problem.row,
                _is_cut_off(sample, order.sampling),
                problem.in_thought,
            )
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
