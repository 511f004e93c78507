"""Runs one engine's steps in order, on a thread of its own, while the trainer's thread goes on packing."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch

from megatron_nvfp4.engines.base import Engine


class EngineThread:
    def __init__(self, engine: Engine, device: torch.device) -> None:
        self.engine = engine
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="weight-sync")
        # Apart from the trainer's stream, where a send would queue behind the next bucket's packing.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._stopped = False

    def submit[T](self, step: Callable[[Engine], T]) -> Future[T | None]:
        """`step` sees all that the trainer's stream has been given so far. It is skipped after a failure."""
        packed = None if self._stream is None else torch.cuda.current_stream().record_event()

        def run() -> T | None:
            if self._stopped:
                return None
            try:
                if self._stream is not None and packed is not None:
                    torch.cuda.set_device(self._stream.device)
                    packed.synchronize()
                with (
                    torch.no_grad(),
                    nullcontext() if self._stream is None else torch.cuda.stream(self._stream),
                ):
                    result = step(self.engine)
                if self._stream is not None:
                    self._stream.synchronize()
                return result
            except BaseException:
                self._stopped = True
                raise

        return self._thread.submit(run)

    def reset(self) -> Future[None]:
        """Drops the steps that have not begun. Later steps run again."""
        self._stopped = True
        return self._thread.submit(setattr, self, "_stopped", False)

    def halt(self) -> Future[None]:
        self.reset()
        return self._thread.submit(self.engine.halt)

    def close(self) -> None:
        self._thread.submit(self.engine.close)
        self._thread.shutdown()
