"""Keeps the trainer's ranks in step during a sync, so that a failure on one is an error on all."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.trainer.ranks import gather_from_all

ROOT = 0
_HEARTBEAT_SECONDS = 0.5


class Ranks:
    """Has process groups of its own: the job's may wait half an hour for a rank that has died."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.receiving = self.rank == ROOT
        self._backend = "nccl" if device.type == "cuda" else "gloo"
        self._timeout = timedelta(seconds=timeout)
        self._control = self._data = self._receivers = None
        if self.size > 1:
            with self._talking():
                self._control = dist.new_group(backend="gloo", timeout=self._timeout)
                self._data = dist.new_group(backend=self._backend, timeout=self._timeout)

    def choose_receivers(self, receivers: set[int]) -> None:
        """The ranks that `share` reaches."""
        if self._receivers is not None:
            dist.destroy_process_group(self._receivers)
        self.receiving, self._receivers = self.rank in receivers | {ROOT}, None
        if receivers - {ROOT}:
            with self._talking():
                members = sorted(receivers | {ROOT})
                group = dist.new_group(members, backend=self._backend, timeout=self._timeout)
                self._receivers = group if self.receiving else None

    def attempt[T](self, action: Callable[[], T]) -> T:
        """Runs work that involves no other rank, and raises on every rank if it failed on any."""
        outcome: Future[T] = Future()
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)
        self.settle([outcome])
        return outcome.result()

    def settle(self, futures: Sequence[Future] = ()) -> None:
        """Waits for every rank's futures, which must end by themselves, or for the first to fail."""
        while True:
            done, pending = wait(futures, _HEARTBEAT_SECONDS, "FIRST_EXCEPTION")
            error = next(filter(None, (future.exception() for future in futures if future in done)), None)
            state = torch.tensor([error is not None, bool(pending)], dtype=torch.int32)
            if self._control is not None:
                with self._talking():
                    dist.all_reduce(state, group=self._control)
            failed, waiting = state.tolist()
            if failed:
                self._raise_everywhere(error)
            if not waiting:
                return

    def gather[T](self, local: T) -> list[T]:
        with self._talking():
            return gather_from_all(local, self._control)

    def maximum(self, values: Tensor) -> None:
        if self._data is not None:
            with self._talking():
                self._finish([dist.all_reduce(values, dist.ReduceOp.MAX, self._data, async_op=True)])

    def collect(self, messages: dict[int, Tensor]) -> None:
        """Moves each other rank's message into the root's tensor for that rank."""
        if self.rank == ROOT:
            moves = [dist.P2POp(dist.irecv, message, rank, self._data) for rank, message in messages.items()]
        else:
            moves = [dist.P2POp(dist.isend, message, ROOT, self._data) for message in messages.values()]
        if moves:
            with self._talking():
                self._finish(dist.batch_isend_irecv(moves))

    def share(self, data: Tensor) -> None:
        """From the root to the other ranks that have an engine."""
        if self._receivers is not None:
            with self._talking():
                self._finish([dist.broadcast(data, ROOT, self._receivers, async_op=True)])

    def close(self) -> None:
        # After an error other ranks may be in a collective, and destroying an NCCL group would wait for them.
        waits = self._backend == "nccl" and sys.exception() is not None
        for group in (self._control,) if waits else (self._control, self._data, self._receivers):
            if group is not None and dist.is_initialized():
                dist.destroy_process_group(group)
        self._control = self._data = self._receivers = None

    def _finish(self, works: Sequence[dist.Work]) -> None:
        for work in works:
            work.wait(self._timeout)

    def _raise_everywhere(self, error: BaseException | None) -> None:
        message = None if error is None else str(error)
        if error is not None and not isinstance(error, InputError | RunError):
            message = f"The sync failed on rank {self.rank}: {type(error).__name__}: {error}"
        reports = self.gather((isinstance(error, InputError), message))
        bad_input, message = next(report for report in reports if report[1] is not None)
        raise (InputError if bad_input else RunError)(message) from error

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RunError(
                "Another trainer rank died, or did not join the sync within "
                f"{self._timeout.total_seconds():g} s. See its log, and restart the job. Rank {self.rank} "
                f"saw: {str(error).splitlines()[0]}"
            ) from error
