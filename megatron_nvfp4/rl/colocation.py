"""Has the trainer and the engines take turns on the same GPUs. All ranks must call this together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from megatron_nvfp4.rl.clock import now
from megatron_nvfp4.sync.weight_sync import WeightSync


class Turns:
    """Between turns the trainer has the memory, so it also syncs and saves with the engines asleep."""

    def __init__(self, colocated: bool, chunks: Sequence[Any], sync: WeightSync) -> None:
        """`chunks` are in their DDP wrappers. Unless `colocated`, a turn changes nothing."""
        self._colocated, self._chunks, self._sync = colocated, chunks, sync
        self._seconds, self._handed_over = 0.0, False
        if colocated:
            sync.sleep()

    @contextmanager
    def of_the_engines(self) -> Iterator[None]:
        """After an error the engines stay as they are, since a rank may be gone."""
        self.hand_over()
        yield
        self.take_back()

    def hand_over(self) -> None:
        if self._colocated:
            started = now()
            for chunk in self._chunks:
                chunk.offload_grad_buffers(empty_cache=False)
            self._handed_over = True
            self._sync.release()
            self._sync.wake()
            self._seconds += now() - started

    def take_back(self) -> None:
        if self._handed_over:
            started, self._handed_over = now(), False
            try:
                self._sync.sleep()
            finally:  # a server that has died has freed its memory too
                for chunk in self._chunks:
                    chunk.restore_grad_buffers()
            self._seconds += now() - started

    def metrics(self) -> dict[str, float]:
        """Of the turns since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return {"switch_seconds": seconds} if self._colocated else {}
