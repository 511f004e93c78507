"""Ends a job of several ranks soon after one has failed or died, and prints the cause first.

Left alone, the others would wait in a collective until its timeout, and any cleanup that touches NCCL would
wait with them. torchrun's SIGTERM does not help, since it only asks `train` to finish its step.
"""

import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.trainer.notices import announce

VOTE_SECONDS = 10
_CLEANUP_SECONDS = VOTE_SECONDS + 8
# In case the rank that is gone had met an error which this one is about to meet too.
_SECONDS_AFTER_A_LOSS = 3
_FOR_EVER = timedelta(days=3650)


class _Watch:
    """Rank 0 listens to every rank, and they to it. A process that ends closes its connections at once."""

    def __init__(self) -> None:
        self._rank, self._group = dist.get_rank(), dist.new_group(backend="gloo")
        self._peers = [0] if self._rank else range(1, dist.get_world_size())
        self.reported: BaseException | None = None
        self._ending, self._nowhere = False, os.open(os.devnull, os.O_WRONLY)
        self._threads = [threading.Thread(target=self._listen, args=[p], daemon=True) for p in self._peers]
        for thread in self._threads:
            thread.start()

    def report(self, error: BaseException) -> None:
        if error is self.reported:
            return
        self.reported = error
        self.end_within(_CLEANUP_SECONDS)
        if isinstance(error, InputError | RunError):
            announce(f"error: {error}")
        else:
            announce(f"error: Rank {self._rank} failed.\n{''.join(traceback.format_exception(error))}")

    def end_within(self, seconds: float | None) -> None:
        self._ending = seconds is not None
        if seconds is None:
            faulthandler.cancel_dump_traceback_later()
        else:  # this timer needs no GIL, which a stuck call may hold
            faulthandler.dump_traceback_later(seconds, exit=True, file=self._nowhere)

    def fail(self, error: BaseException) -> NoReturn:
        self.report(error)
        for note in getattr(error, "__notes__", ()):
            announce(note)
        sys.stdout.flush()
        os._exit(2 if isinstance(error, InputError) else 1)  # Python's own exit would destroy NCCL's groups

    def finish(self) -> None:
        for peer in self._peers:
            self._group.send([torch.zeros(1)], peer, 0).wait()
        for thread in self._threads:
            thread.join()

    def _listen(self, peer: int) -> None:
        try:
            self._group.recv([torch.zeros(1)], peer, 0).wait(_FOR_EVER)
        except RuntimeError:
            if not self._ending:
                self.end_within(_SECONDS_AFTER_A_LOSS)
                if self._rank < 2:  # one line is enough
                    announce(f"error: Rank {peer} has ended, so the job ends. See that rank's output.")


_watch: _Watch | None = None


@contextmanager
def ending_together() -> Iterator[None]:
    """For processes that are the job's alone: after an error, this one exits here."""
    global _watch
    _watch = _Watch()
    try:
        yield
        _watch.finish()
    except BaseException as error:
        _watch.fail(error)
    _watch = None


def is_ending() -> bool:
    """Whether this process will exit without the other ranks, so that it must not wait for them."""
    return _watch is not None and _watch.reported is not None


def report_failure(error: BaseException) -> None:
    """For an error that will end the job: call this before any cleanup, which then has a time limit."""
    if _watch is not None:
        _watch.report(error)


@contextmanager
def without_time_limit() -> Iterator[None]:
    """For work after a failure that all ranks have agreed to do."""
    if _watch is not None:
        _watch.end_within(None)
    try:
        yield
    finally:
        if _watch is not None:
            _watch.end_within(_CLEANUP_SECONDS)
