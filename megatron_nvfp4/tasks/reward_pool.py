"""Scores responses in other processes, so that a reward which hangs or crashes can be ended.

Before it holds a model, the trainer forks a supervisor, which forks the workers and replaces them. So
rewards need not be picklable, no worker keeps old pages of the weights, and none outlives a killed trainer.
"""

import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Annotated, Any, Literal

from pydantic import Field

from megatron_nvfp4.errors import RunError, Stopped
from megatron_nvfp4.files.settings import AnyCase, Section
from megatron_nvfp4.tasks.fork_signals import NotInherited, hold_signals
from megatron_nvfp4.tasks.rewards import Reward, Score

_SECONDS_BETWEEN_POLLS = 0.1
_NO_CUDA_AFTER_FORK = re.compile("CUDA in forked subprocess|CUDA error: initialization error")
_logger = logging.getLogger(__name__)


class Scoring(Section):
    workers: Annotated[int, Field(ge=0, le=256)] = 4
    """Of each rank. With 0, rewards run in the trainer's own process."""
    timeout_seconds: Annotated[float, Field(gt=0, le=86400)] = 60
    on_failure: Annotated[Literal["stop", "skip"], AnyCase] = "stop"


@dataclass(frozen=True)
class Answer:
    response: str
    label: str
    row: dict[str, Any]
    truncated: bool
    in_thought: bool = False


@dataclass(frozen=True)
class Failure:
    reason: str


class RewardPool:
    def __init__(self, reward: Reward, settings: Scoring) -> None:
        self._reward, self._settings = reward, settings
        self.cancelled = threading.Event()
        self._supervisor = _Child(_Supervisor(reward, settings).serve) if settings.workers else None

    def score(self, answers: list[Answer]) -> list[Score | Failure]:
        """Under `on_failure: stop`, the first failure is raised."""
        results = (
            self._score_here(answers) if self._supervisor is None else self._ask(self._supervisor, answers)
        )
        reasons = [result.reason for result in results if isinstance(result, Failure)]
        if self._supervisor is not None and any(map(_NO_CUDA_AFTER_FORK.search, reasons)):
            _logger.warning("The reward uses the GPU, so it runs in the trainer's process from now on.")
            self.close()
            return self.score(answers)
        if reasons and self._settings.on_failure == "stop":
            raise RunError(
                f"{reasons[0]}\nMend it, or set scoring.on_failure=skip to leave such samples out. A reward "
                "that needs the trainer's own process needs scoring.workers=0."
            )
        return results

    def close(self) -> None:
        if self._supervisor is not None:
            with suppress(OSError):
                self._supervisor.pipe.send(None)
            self._supervisor.reap()
            self._supervisor = None

    def _ask(self, supervisor: "_Child", answers: list[Answer]) -> list[Score | Failure]:
        try:
            supervisor.pipe.send(answers)
            while not supervisor.pipe.poll(_SECONDS_BETWEEN_POLLS):
                self._heed_cancellation()
            return supervisor.pipe.recv()
        except (EOFError, OSError):
            raise RunError("The process that runs the rewards was killed. Check the host's memory.") from None

    def _score_here(self, answers: list[Answer]) -> list[Score | Failure]:
        results: list[Score | Failure] = []
        for answer in answers:
            self._heed_cancellation()
            results.append(_score_with_alarm(self._reward, answer, self._settings))
            if isinstance(results[-1], Failure) and self._settings.on_failure == "stop":
                break
        return results

    def _heed_cancellation(self) -> None:
        if self.cancelled.is_set():
            raise Stopped("Stopped by a signal while rewards were running.")


class _Child:
    """A forked process that leads its own group, so that what it starts can be ended with it."""

    def __init__(self, work: Callable[[Connection], None]) -> None:
        self.pipe, theirs = Pipe()
        sys.stdout.flush()
        mask = hold_signals()
        with warnings.catch_warnings(action="ignore"):  # of threads, none of which the child needs
            self.pid = os.fork()
        if self.pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
            return
        try:
            os.setpgid(0, 0)
            self.pipe.close()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # the step must be able to finish
                signal.signal(number, NotInherited())
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            work(theirs)
        finally:
            os._exit(0)

    def kill(self) -> int:
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)
        return self.reap()

    def reap(self) -> int:
        self.pipe.close()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class _Supervisor:
    def __init__(self, reward: Reward, settings: Scoring) -> None:
        self._reward, self._settings = reward, settings
        self._idle: list[_Child] = []
        self._busy: dict[_Child, tuple[int, float]] = {}
        """Each one's answer, and its deadline."""

    def serve(self, trainer: Connection) -> None:
        self._trainer = trainer
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        try:
            while (answers := trainer.recv()) is not None:
                trainer.send(self._score(answers))
        finally:
            for worker in (*self._idle, *self._busy):
                worker.kill()

    def _score(self, answers: list[Answer]) -> list[Score | Failure]:
        waiting, results = deque(range(len(answers))), {}
        while waiting or self._busy:
            while waiting and len(self._busy) < self._settings.workers:
                worker, index = self._idle.pop() if self._idle else _Child(self._work), waiting.popleft()
                self._busy[worker] = index, time.monotonic() + self._settings.timeout_seconds
                with suppress(OSError):  # reading tells that it died
                    worker.pipe.send(answers[index])
            patience = min(deadline for _, deadline in self._busy.values()) - time.monotonic()
            if self._trainer in wait([self._trainer, *(worker.pipe for worker in self._busy)], patience):
                raise EOFError("The trainer has ended, or wants to.")
            for worker, (index, deadline) in list(self._busy.items()):
                if worker.pipe.poll() or time.monotonic() >= deadline:
                    results[index] = result = self._collect(worker, answers[index])
                    if isinstance(result, Failure) and self._settings.on_failure == "stop":
                        while self._busy:
                            self._busy.popitem()[0].kill()
                        return [result]
        return [results[index] for index in range(len(answers))]

    def _collect(self, worker: _Child, answer: Answer) -> Score | Failure:
        del self._busy[worker]
        if not worker.pipe.poll():
            worker.kill()
            return _too_slow(self._reward, answer, self._settings)
        try:
            result = worker.pipe.recv()
        except (EOFError, OSError):
            return _failure(self._reward, answer, f"ended its process with exit code {worker.kill()}")
        self._idle.append(worker)
        return result

    def _work(self, supervisor: Connection) -> None:
        self._trainer.close()
        while True:
            result = _score(self._reward, supervisor.recv())
            sys.stdout.flush()
            supervisor.send(result)


class _Alarm(BaseException):
    """Passes a reward's own `except Exception`."""


class _RaiseAlarm(NotInherited):
    def __call__(self, number: int, frame: object) -> None:
        raise _Alarm


def _score_with_alarm(reward: Reward, answer: Answer, settings: Scoring) -> Score | Failure:
    if threading.current_thread() is not threading.main_thread():
        return _score(reward, answer)
    earlier = signal.signal(signal.SIGALRM, _RaiseAlarm())
    try:
        signal.setitimer(signal.ITIMER_REAL, settings.timeout_seconds)
        return _score(reward, answer)
    except _Alarm:
        return _too_slow(reward, answer, settings)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def _score(reward: Reward, answer: Answer) -> Score | Failure:
    extras: dict[str, Any] = {
        "row": answer.row,
        "truncated": answer.truncated,
        "in_thought": answer.in_thought,
    }
    process = os.getpid()
    try:
        return reward.score(answer.response, answer.label, **extras)
    except RunError as error:
        return Failure(str(error))
    except (Exception, SystemExit) as error:
        if os.getpid() != process:  # the reward forked, and its child must not go on as a second worker
            code = error.code if isinstance(error, SystemExit) else 1
            os._exit(code if isinstance(code, int) else code is not None)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return _failure(reward, answer, f"raised {error!r:.300} at {frame.filename}:{frame.lineno}")


def _too_slow(reward: Reward, answer: Answer, settings: Scoring) -> Failure:
    return _failure(reward, answer, f"ran past scoring.timeout_seconds, {settings.timeout_seconds:g} s,")


def _failure(reward: Reward, answer: Answer, what: str) -> Failure:
    return Failure(f"The reward '{reward.name}' {what} for label {answer.label!r:.80}.")
