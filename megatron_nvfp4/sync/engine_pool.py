"""Runs a step on several engines at once, each from the ranks that drive it, and tells every rank."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import torch

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.engines.plugin import Plugin
from megatron_nvfp4.sync.collectives import Ranks
from megatron_nvfp4.sync.engine_thread import EngineThread

# Long enough for a sound engine's transfer, which could strand the server if it were cut short.
_SECONDS_AFTER_CTRL_C = 5.0


class EnginePool:
    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self._threads: dict[int, EngineThread] = {}
        self.count = 0

    def add(self, engine: Engine, senders: Sequence[int]) -> None:
        if self._ranks.rank in senders:
            self._threads[self.count] = EngineThread(engine, self._device)
        self.count += 1

    def remove_last(self) -> None:
        self.count -= 1
        if thread := self._threads.pop(self.count, None):
            thread.close()

    def start(self, steps: Mapping[int, Callable[[Engine], Any]]) -> dict[int, Future]:
        """The steps of those engines that this rank drives."""
        return {index: self._threads[index].submit(steps[index]) for index in steps if index in self._threads}

    def start_on_plugins(self, steps: Mapping[int, Callable[[Plugin], Any]]) -> dict[int, Future]:
        return self.start({index: partial(_on_plugin, step) for index, step in steps.items()})

    def results(self, futures: Mapping[int, Future]) -> dict[int, Any]:
        """All ranks call this together, and get every engine's result, in the engines' order."""
        self._ranks.settle(list(futures.values()))
        gathered = self._ranks.gather({index: future.result() for index, future in futures.items()})
        found = {index: result for share in gathered for index, result in share.items()}
        return {index: found[index] for index in sorted(found)}

    def on_engines[T](self, step: Callable[[Engine], T], among: Iterable[int] | None = None) -> dict[int, T]:
        return self.results(self.start(dict.fromkeys(range(self.count) if among is None else among, step)))

    def on_plugins[T](self, step: Callable[[Plugin], T], among: Iterable[int]) -> dict[int, T]:
        return self.on_engines(partial(_on_plugin, step), among)

    def reset(self, cause: BaseException) -> None:
        self._hurry([thread.reset() for thread in self._threads.values()], cause)

    def halt(self, cause: BaseException) -> list[BaseException]:
        """Involves no other rank, since one may be dead. Returns why any engine could not be paused."""
        halts = [thread.halt() for thread in self._threads.values()]
        self._hurry(halts, cause)
        return [error for halt in halts if (error := halt.exception())]

    def close(self) -> None:
        for thread in self._threads.values():
            thread.close()

    def _hurry(self, last_steps: list[Future[None]], cause: BaseException) -> None:
        """Ctrl-C must not wait out a hung engine's timeout."""
        while not isinstance(cause, Exception) and wait(last_steps, _SECONDS_AFTER_CTRL_C).not_done:
            for thread in self._threads.values():
                thread.engine.interrupt()


def _on_plugin[T](step: Callable[[Plugin], T], engine: Engine) -> T:
    assert engine.plugin is not None
    return step(engine.plugin)
