"""One call that takes a Megatron model's current weights to rollout engines, and proves that they arrived."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, Self

import torch
import torch.distributed as dist

from megatron_nvfp4.engines.base import Engine, LogprobCheck, Manifest
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.models.shapes import ModelSource, describe_model
from megatron_nvfp4.packing.buckets import fill_buckets
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.sync.collectives import Ranks
from megatron_nvfp4.sync.engine_thread import EngineThread
from megatron_nvfp4.sync.gather import Packer
from megatron_nvfp4.sync.shard_plan import Holding, plan_blocks, shards_to_send
from megatron_nvfp4.trainer.logprobs import measure_probe
from megatron_nvfp4.trainer.sites import Model, finish_parameter_gather, language_models

# Long enough for a sound engine's transfer, which could strand the server if it were cut short.
_SECONDS_AFTER_CTRL_C = 5.0


@dataclass(frozen=True, kw_only=True)
class SyncResult:
    """The same on every rank, but for the time."""

    version: int
    bytes_sent: int
    """To each engine."""
    transfers: int
    checks: tuple[str, ...]
    """For each engine: `checksum`, `probe`, `direct` (copied within this process) or `none`."""
    probe_gap: float | None
    """The largest of the probed engines' mean absolute logprob gaps."""
    paused_seconds: float


class WeightSync:
    """Build it, and call it, on every rank together. Building waits for the engines and checks them.

    Args:
        model: this rank's chunks, wrapped in DDP or not.
        plan: what `apply_recipe` returned.
        hf_config: the model's Hugging Face id, folder, config.json or that file's content.
        version: the first update is this plus one.
        bucket_bytes: the most in one transfer, unless a single matrix is larger.
        staging_bytes: the memory for buckets. What fits in it is packed before the engines pause.
        timeout: seconds to wait for another rank. Engines have their own.
    """

    def __init__(
        self,
        model: Model,
        plan: PrecisionPlan,
        engines: Sequence[Engine],
        hf_config: ModelSource,
        *,
        version: int = 0,
        bucket_bytes: int = 256 * 2**20,
        staging_bytes: int = 1536 * 2**20,
        timeout: float = 600,
    ) -> None:
        if not engines or min(bucket_bytes, staging_bytes, timeout) <= 0:
            raise InputError("A sync needs an engine, and sizes and a timeout above zero.")
        self._model, self.version = model, version
        device = next(language_models(model)[0].parameters()).device
        senders = [
            engine.senders(index, len(engines), dist.get_world_size()) for index, engine in enumerate(engines)
        ]
        self._ranks = Ranks({rank for ranks in senders for rank in ranks}, device, timeout)
        self._lanes = {
            index: EngineThread(engine, device)
            for index, engine in enumerate(engines)
            if self._ranks.rank in senders[index]
        }
        self._checks: tuple[str, ...] = ()
        self._closed = False
        try:
            shapes = self._ranks.attempt(lambda: describe_model(hf_config))
            shards = self._ranks.attempt(lambda: shards_to_send(model, plan, shapes))
            blocks = plan_blocks(self._ranks.gather([Holding.of(shard) for shard in shards]), plan, shapes)
            self._manifest = Manifest(plan, shapes, fill_buckets(blocks, bucket_bytes), device)
            self._packer = self._ranks.attempt(
                lambda: Packer(shards, self._manifest.buckets, self._ranks, staging_bytes)
            )
            self._connect()
        except BaseException:
            self.close()
            raise

    @torch.no_grad()
    def update(self) -> SyncResult:
        """Sends every weight. After an error no engine serves mixed weights, and a retry heals them."""
        if self._closed:
            raise InputError("This sync is closed. Build a new one.")
        self._ranks.settle()
        if not self._checks:
            self._connect()
        finish_parameter_gather(self._model)
        self._packer.survey()
        probe = self._probe() if "probe" in self._checks else None
        for index in range(self._packer.buffers):
            self._packer.fill(index)

        paused = time.perf_counter()
        try:
            self._on_engines(methodcaller("begin"))
            self._send_buckets()
            gaps = [gap for gap in self._on_engines(methodcaller("finish", probe)) if gap is not None]
            self._on_engines(methodcaller("publish", self.version + 1))
        except BaseException as error:
            self._checks = ()
            outcome = self._halt(error)
            if isinstance(error, InputError | RunError):
                raise type(error)(f"{error}\n{outcome}") from error.__cause__
            raise
        self.version += 1
        return SyncResult(
            version=self.version,
            bytes_sent=sum(bucket.nbytes for bucket in self._manifest.buckets),
            transfers=len(self._manifest.buckets),
            checks=self._checks,
            probe_gap=max(gaps, default=None),
            paused_seconds=time.perf_counter() - paused,
        )

    def close(self) -> None:
        """Frees the buffers and the connections. The engines go on serving."""
        if not self._closed:
            self._closed = True
            for lane in self._lanes.values():
                lane.close()
            self._ranks.close()
            vars(self).pop("_packer", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> None:
        try:
            while not all(self._on_engines(methodcaller("is_up"))):
                pass
            self._checks = tuple(self._on_engines(methodcaller("connect", self._manifest)))
        except BaseException as error:
            self._hurry([lane.reset() for lane in self._lanes.values()], error)
            raise

    def _probe(self) -> LogprobCheck:
        measured = self._ranks.attempt(lambda: measure_probe(self._model, self._manifest.vocab_size))
        return LogprobCheck(*next(filter(None, self._ranks.gather(measured))))

    def _send_buckets(self) -> None:
        in_flight: deque[list[Future]] = deque()
        for index in range(len(self._manifest.buckets)):
            if index >= self._packer.buffers:
                self._ranks.settle(in_flight.popleft())
                self._packer.fill(index)
            in_flight.append(
                [
                    lane.submit(methodcaller("send", self._packer.filled[index]))
                    for lane in self._lanes.values()
                ]
            )
        self._ranks.settle([future for futures in in_flight for future in futures])

    def _on_engines[T](self, step: Callable[[Engine], T]) -> list[T]:
        """Every engine's result, in the order that they were given in."""
        futures = {index: lane.submit(step) for index, lane in self._lanes.items()}
        self._ranks.settle(list(futures.values()))
        gathered = self._ranks.gather({index: future.result() for index, future in futures.items()})
        results: dict[int, Any] = {index: result for share in gathered for index, result in share.items()}
        return [results[index] for index in sorted(results)]

    def _halt(self, cause: BaseException) -> str:
        """Involves no other rank, since one may be dead."""
        halts = [lane.halt() for lane in self._lanes.values()]
        self._hurry(halts, cause)
        refusals = [f" Pausing again failed: {error}" for halt in halts if (error := halt.exception())]
        return (
            f"Version {self.version + 1} was not published; engines stay paused until an update succeeds."
            + "".join(refusals)
        )

    def _hurry(self, last_steps: list[Future[None]], cause: BaseException) -> None:
        """Ctrl-C must not wait out a hung engine's timeout."""
        while not isinstance(cause, Exception) and wait(last_steps, _SECONDS_AFTER_CTRL_C).not_done:
            for lane in self._lanes.values():
                lane.engine.interrupt()
