"""When to sync, and what to sample with those weights.

At a sync the sampler is given every batch that the bound on staleness allows, and the next sync waits for
them. So which weights sample which batch never depends on timing, and a run can be repeated.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from megatron_nvfp4.rl.clock import now
from megatron_nvfp4.rl.colocation import Turns
from megatron_nvfp4.rl.learner import policies
from megatron_nvfp4.rl.learner.grpo import TrainingBatch
from megatron_nvfp4.rl.learner.passes import Passes
from megatron_nvfp4.rl.rollouts import RolloutQueue, Rollouts, Weights
from megatron_nvfp4.rl.setup.config import Asynchronous
from megatron_nvfp4.sync.weight_sync import WeightSync


class Schedule:
    def __init__(
        self,
        settings: Asynchronous,
        steps: int,
        sync: WeightSync,
        queue: RolloutQueue,
        prepare: Callable[[Rollouts], TrainingBatch],
        trainer: Passes,
        then: Passes | None,
        turns: Turns,
    ) -> None:
        """`then` keeps the trainer's weights of the last sync, to tell staleness from quantization."""
        self._settings, self._steps, self._sync, self._queue = settings, steps, sync, queue
        self._prepare, self._trainer, self._then, self._turns = prepare, trainer, then, turns
        self._ready: deque[TrainingBatch] = deque()
        self._synced: Weights | None = None
        self._sent: tuple[Weights, dict[str, Any]] | None = None

    def current_weights(self, steps_done: int) -> Weights:
        """Gives them to the sampler ahead of time. If a sync is due next, this one stands for it."""
        weights, metrics = self._send(steps_done)
        self._sent = weights, metrics | {"sync_seconds": 0.0}
        return weights

    def next_batch(self, steps_done: int) -> tuple[TrainingBatch, dict[str, Any]]:
        """The batch, and the metrics of the sync and of the wait for it."""
        waited = self._queue.waited_seconds
        metrics = {"sync_bytes": 0, "sync_check": None, "sync_seconds": 0.0}
        if self._synced is None or steps_done - self._synced.steps >= self._settings.sync_interval:
            self._synced, metrics = self._send(steps_done)
        with self._turns.of_the_engines():
            if self._synced.steps == steps_done:
                self._order(self._synced)
            batch = self._ready.popleft() if self._ready else self._take(steps_done)
        return batch, metrics | self._turns.metrics() | {"wait_seconds": self._queue.waited_seconds - waited}

    def _send(self, steps_done: int) -> tuple[Weights, dict[str, Any]]:
        if self._sent is not None and self._sent[0].steps == steps_done:
            return self._sent
        self._queue.wait_until_idle()
        started = now()
        sent = self._sync.update()
        checks = "+".join(sorted(set(sent.checks)))
        metrics = {"sync_bytes": sent.bytes_sent, "sync_check": checks, "sync_seconds": now() - started}
        return Weights(sent.version, steps_done), metrics

    def _order(self, synced: Weights) -> None:
        drawn, steps_done = len(self._queue), synced.steps
        wanted = min(self._settings.max_staleness + 1, self._steps - steps_done)
        for _ in range(max(wanted, 1) - drawn - len(self._ready)):
            self._queue.order(synced)
        if self._then is not None:
            # The sampler is at work again, and this is the last chance to score with the earlier weights.
            self._ready.extend(self._take(steps_done) for _ in range(drawn))
            policies.copy_weights(self._trainer.chunks, self._then.chunks)

    def _take(self, steps_done: int) -> TrainingBatch:
        batch = self._prepare(self._queue.take())
        if self._then is not None and batch.rollouts.weights.steps < steps_done:
            self._then.record_logprobs(batch.updates, "then")
        return batch
