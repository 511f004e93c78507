"""Turns a request to stop into a flag, so that the run can finish its step and save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_nvfp4.tasks.fork_signals import NotInherited

# Ctrl-C; Slurm's pre-emption and time limit; and the early warning that `sbatch --signal` can send.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopRequest(threading.Event, NotInherited):
    """Also the signals' handler. A second Ctrl-C stops at once.

    A second SIGTERM sets the events in `cancels`, which end the wait for samples or rewards.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cancels: list[threading.Event] = []
        self._terminations = 0

    def __call__(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self.is_set():
            raise KeyboardInterrupt
        self._terminations += number == signal.SIGTERM
        for event in (self, *(self.cancels if self._terminations > 1 else ())):
            if not event.is_set():
                event.set()


@contextmanager
def deferred_stop(*cancels: threading.Event) -> Iterator[StopRequest]:
    """Nested blocks share one flag."""
    outer = signal.getsignal(signal.SIGTERM)
    requested = outer if isinstance(outer, StopRequest) else StopRequest()
    requested.cancels = list(cancels)
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return
    earlier = {number: signal.signal(number, requested) for number in STOP_SIGNALS}
    try:
        yield requested
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
