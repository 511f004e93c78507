"""What engines behind a URL have in common."""

import os
import time
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress

import torch

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.engines.control import EngineControl
from megatron_nvfp4.engines.http import CLEANUP_SECONDS, SECONDS_BEFORE_NOTICE
from megatron_nvfp4.engines.ownership import Ownership
from megatron_nvfp4.engines.plugin import Plugin
from megatron_nvfp4.engines.probe import LogprobCheck, ProbeLimit
from megatron_nvfp4.errors import InputError, RunError, suggest
from megatron_nvfp4.targets.engine import ENGINE_NCCL, NCCL_VARIABLES
from megatron_nvfp4.transfer.transports import device_info, device_kind

_SECONDS_BETWEEN_TRIES = 0.5


class RemoteEngine(Engine):
    def __init__(
        self,
        control: EngineControl,
        sender: int | None,
        tolerance: float | None,
        start_timeout: float,
        run: str | None,
    ) -> None:
        if not min(1 if tolerance is None else tolerance, control.server.timeout, start_timeout) > 0:
            raise InputError("An engine's probe_tolerance and timeouts must be above zero.")
        self._control, self._server, self._sender = control, control.server, sender
        self._ownership, self._probe_limit = Ownership(control, run), ProbeLimit(self._server.name, tolerance)
        self._check = "none"
        self._patience = start_timeout
        self._waiting_since: float | None = None
        self._announced = self._keep_requests = self._asleep = False
        self._cache_may_be_gone = False
        """Set by `connect` for a server that can sleep, since a killed run may have left it so."""

    def senders(self, index: int, engines: int, ranks: int) -> Sequence[int]:
        """Evenly spread, which shares out the traffic and suits engines that sit on the trainer's GPUs."""
        if self._sender is not None and not 0 <= self._sender < ranks:
            raise InputError(f"sender is {self._sender}, but the trainer has ranks 0 to {ranks - 1}.")
        return [index * ranks // engines if self._sender is None else self._sender]

    def is_up(self) -> bool:
        self._waiting_since = self._waiting_since or time.monotonic()
        try:
            self._require_started()
        except RunError as error:
            waited = time.monotonic() - self._waiting_since
            if waited < self._patience:
                if waited >= SECONDS_BEFORE_NOTICE and not self._announced:
                    self._announced = True
                    self._server.say_waiting("start", self._patience)
                time.sleep(_SECONDS_BETWEEN_TRIES)
                return False
            self._waiting_since = None
            raise RunError(
                f"{self._server.name} was not ready within {self._patience:g} s. Start it, correct the URL, "
                f"or allow more time. The last try: {error}"
            ) from None
        # Any later wait is for the retry after a failure.
        self._patience, self._waiting_since, self._announced = self._server.timeout, None, False
        return True

    def why_not_bitwise(self, device: torch.device) -> str | None:
        """Why a trainer on `device` would not get this server's bits."""
        name, ours = self._server.name, device_kind(device)
        theirs = (
            Plugin(self._server, self._control.call, None).bitwise_device() if self._has_plugin() else None
        )
        if theirs is None:
            return f"{name} was started without it, which `emit --plugin --bitwise` has the settings for."
        return None if theirs == ours else f"{name} runs on {theirs}, and the trainer on {ours}."

    def prepare(self, probe: LogprobCheck | None, keep_requests: bool) -> None:
        self._keep_requests = keep_requests
        self._ownership.claim()
        if self._check == "probe" and probe is not None and not (self._probe_limit.settled or self._asleep):
            with suppress(RunError):  # a server that an earlier run left paused gives no answer
                self._probe_limit.note_start(probe, self._logprobs(probe, CLEANUP_SECONDS))

    def publish(self, version: int) -> None:
        self._ownership.publish(str(version))
        if self.plugin:
            self.plugin.accept()
        if not self._asleep:
            self.wake()

    def serving_as(self, version: int) -> AbstractContextManager[None]:
        """For sampling from the weights that the server already holds."""
        self.wake()
        return self._ownership.relabelled(str(version))

    def sleep(self) -> None:
        self._ownership.claim()
        if not self._asleep:
            self._require_able_to_sleep()
            self._control.pause()
            self._asleep = self._cache_may_be_gone = True
            self._control.sleep()

    def wake(self) -> None:
        if self._cache_may_be_gone:
            self._control.wake()
        self._asleep = self._cache_may_be_gone = False
        self._control.resume()

    def interrupt(self) -> None:
        self._server.interrupt()

    def halt(self) -> None:
        if not self._ownership.lost:
            try:
                self._control.pause(CLEANUP_SECONDS)
            finally:
                self._disconnect()

    def close(self) -> None:
        self._ownership.release()
        self._disconnect()

    def _disconnect(self) -> None:
        """It must not fail, whatever became of the server."""
        if self.plugin and not self._ownership.lost:
            self.plugin.leave(CLEANUP_SECONDS)

    def _pause(self) -> None:
        self._control.pause(keep_requests=self._keep_requests)

    def _probe(self, probe: LogprobCheck | None) -> float | None:
        if self._check != "probe" or probe is None:
            return None
        self.wake()
        return self._probe_limit.require_close(probe, self._logprobs(probe, None))

    @abstractmethod
    def _has_plugin(self) -> bool: ...

    @abstractmethod
    def _require_able_to_sleep(self) -> None: ...

    @abstractmethod
    def _logprobs(self, probe: LogprobCheck, timeout: float | None) -> list[list[float]]:
        """The engine's, for each of the probe's tokens but a sequence's first."""

    def _require_started(self) -> None:
        self._server.get("health", CLEANUP_SECONDS)


def choose(setting: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InputError(f"Unknown {setting} '{value}'. {suggest(str(value), choices)}")
    return value


def warn_if_nccl_differs(engine: str, device: torch.device) -> None:
    """For an engine that cannot be asked: it is taken to have what its supported release brings."""
    ours, differences = device_info(device), []
    if ours and ours["nccl"] != ENGINE_NCCL:
        differences.append(
            f"This process has NCCL {ours['nccl']}, and {engine} most likely {ENGINE_NCCL}. They refuse each "
            f"other: install nvidia-nccl-cu13=={ENGINE_NCCL} here."
        )
    if ours and not NCCL_VARIABLES.keys() <= os.environ.keys():
        differences.append(
            f"{engine} most likely runs with NCCL_CUMEM_ENABLE=0, and this process does not. The transfer "
            "may hang: set it before the trainer starts."
        )
    for difference in differences:
        warnings.warn(difference, RuntimeWarning, stacklevel=2)
