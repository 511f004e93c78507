"""Keeps a run's signal handlers out of the processes that a reward forks, which `terminate()` must end."""

import os
import signal
import threading

_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM}
_forking = threading.local()


class NotInherited:
    """A handler that a forked child replaces by the default one. By itself, it ignores the signal."""

    def __call__(self, number: int, frame: object) -> None:
        pass


def hold_signals() -> set[int]:
    """Returns the mask to restore."""
    return signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _before() -> None:
    _forking.mask = hold_signals()  # or a child would lose a signal that comes before its handlers are reset


def _after() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    for number in _SIGNALS:
        if isinstance(signal.getsignal(number), NotInherited):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _after()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
