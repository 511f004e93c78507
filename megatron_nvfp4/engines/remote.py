"""What engines behind a URL have in common."""

import time
import warnings
from collections.abc import Sequence

import torch

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.errors import InputError, RunError, suggest
from megatron_nvfp4.packing.carriers import whereabouts
from megatron_nvfp4.targets.engine import ENGINE_NCCL, NCCL_VARIABLES

PROBE_TOLERANCE = 0.5
# An engine that has just failed may be hung, and the error should not wait for a second full timeout.
CLEANUP_SECONDS = 5.0
_SECONDS_BETWEEN_TRIES = 0.5


class RemoteEngine(Engine):
    def __init__(self, server: Server, sender: int | None, tolerance: float, start_timeout: float) -> None:
        if not min(tolerance, server.timeout, start_timeout) > 0:
            raise InputError("An engine's probe_tolerance and timeouts must be above zero.")
        self._server, self._sender, self._tolerance = server, sender, tolerance
        self._patience = start_timeout
        self._waiting_since: float | None = None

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
            if time.monotonic() - self._waiting_since < self._patience:
                time.sleep(_SECONDS_BETWEEN_TRIES)
                return False
            self._waiting_since = None
            raise RunError(
                f"{self._server.name} was not ready within {self._patience:g} s. Start it, correct the URL, "
                f"or allow more time. The last try: {error}"
            ) from None
        # Any later wait is for the retry after a failure.
        self._patience, self._waiting_since = self._server.timeout, None
        return True

    def interrupt(self) -> None:
        self._server.interrupt()

    def _require_started(self) -> None:
        self._server.get("health", CLEANUP_SECONDS)


def choose(setting: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InputError(f"Unknown {setting} '{value}'. {suggest(str(value), choices)}")
    return value


def warn_if_nccl_differs(engine: str, device: torch.device) -> None:
    """For an engine that cannot be asked: it is taken to have what its supported release brings."""
    ours, differences = whereabouts(device), []
    if ours and ours["nccl"] != ENGINE_NCCL:
        differences.append(
            f"This process has NCCL {ours['nccl']}, and {engine} most likely {ENGINE_NCCL}. They refuse each "
            f"other: install nvidia-nccl-cu13=={ENGINE_NCCL} here."
        )
    if ours and ours["cumem"] != NCCL_VARIABLES["NCCL_CUMEM_ENABLE"]:
        differences.append(
            f"{engine} most likely runs with NCCL_CUMEM_ENABLE=0, and this process does not. The transfer "
            "may hang: set it before the trainer starts."
        )
    for difference in differences:
        warnings.warn(difference, RuntimeWarning, stacklevel=2)
