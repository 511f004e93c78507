"""One call that takes a Megatron model's current weights to rollout engines, and proves that they arrived."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller
from typing import Self

import torch
import torch.distributed as dist

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.engines.builtin import InProcessEngine
from megatron_nvfp4.engines.probe import LogprobCheck
from megatron_nvfp4.engines.remote import choose
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.models.shapes import ModelSource, describe_model
from megatron_nvfp4.models.support import require_syncable
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.sync.amax_table import AmaxTable
from megatron_nvfp4.sync.collectives import Ranks
from megatron_nvfp4.sync.delta_encoder import DeltaEncoder
from megatron_nvfp4.sync.delta_sync import DeltaSync, TransferStats
from megatron_nvfp4.sync.engine_pool import EnginePool
from megatron_nvfp4.sync.gather import Packer
from megatron_nvfp4.sync.shard_plan import ShardInfo, plan_blocks, shards_to_send
from megatron_nvfp4.trainer.logprobs import measure_probe
from megatron_nvfp4.trainer.quantize.apply import is_bitwise
from megatron_nvfp4.trainer.sites import Model, finish_parameter_gather, language_models
from megatron_nvfp4.transfer.buckets import fill_buckets
from megatron_nvfp4.transfer.manifest import Manifest
from megatron_nvfp4.transfer.sender import MessageSender


@dataclass(frozen=True, kw_only=True)
class SyncResult:
    """The same on every rank, but for the time."""

    version: int
    bytes_sent: int
    """To the engine that was sent the most. A message for several of its ranks counts once for each."""
    transfers: int
    checks: tuple[str, ...]
    """For each engine: `digest`, `checksum`, `probe`, `direct` (copied within this process) or `none`."""
    probe_gap: float | None
    """The largest of the probed engines' mean absolute logprob gaps."""
    paused_seconds: float
    in_full: tuple[bool, ...]
    """For each engine: whether it was sent every weight, and not only what had changed."""
    bytes_by_rank: tuple[int, ...]
    """What each trainer rank sent to the engines that run the serving plugin."""


class WeightSync:
    """Build it, and call it, on every rank together. Building waits for the engines and checks them.

    Args:
        model: this rank's chunks, wrapped in DDP or not.
        plan: what `apply_recipe` returned.
        hf_config: the model's Hugging Face id, folder, config.json or that file's content.
        version: the first update is this plus one.
        bucket_bytes: the most in one transfer, unless a single matrix is larger.
        staging_bytes: the memory for an update on its way. What fits in it is ready before the pause.
        timeout: seconds to wait for another rank. Engines have their own.
        delta: whether engines with the serving plugin are sent only what changed.
        base: where each rank keeps the packed copy of its share that `delta` needs: `device` or `host`.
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
        delta: bool = True,
        base: str = "device",
    ) -> None:
        if not engines or min(bucket_bytes, staging_bytes, timeout) <= 0:
            raise InputError("A sync needs an engine, and sizes and a timeout above zero.")
        self._model, self.version, self._delta, self._staging_bytes = model, version, delta, staging_bytes
        device = next(language_models(model)[0].parameters()).device
        base_device = device if choose("base", base, ("device", "host")) == "device" else torch.device("cpu")
        self._senders = [
            engine.senders(index, len(engines), dist.get_world_size()) for index, engine in enumerate(engines)
        ]
        self._ranks = ranks = Ranks(device, timeout)
        self._pool, self._sender = EnginePool(ranks, device), MessageSender(ranks.rank, device)
        for engine, senders in zip(engines, self._senders, strict=True):
            self._pool.add(engine, senders)
        self._checks: tuple[str, ...] = ()
        self._gathered: list[int] = []
        """The engines without the plugin. They are sent whole buckets, which rank 0 assembles."""
        self._closed = self._published = False
        try:
            shapes = ranks.attempt(lambda: describe_model(hf_config))
            shards = ranks.attempt(lambda: shards_to_send(model, plan, shapes))
            if not all(isinstance(engine, InProcessEngine) for engine in engines):
                require_syncable(plan, shapes)
            self._shard_infos = ranks.gather([ShardInfo.of(shard) for shard in shards])
            self._blocks = plan_blocks(self._shard_infos, plan, shapes)
            self._manifest = Manifest(
                plan, shapes, fill_buckets(self._blocks, bucket_bytes), device, is_bitwise(model)
            )
            self._amax_table = ranks.attempt(lambda: AmaxTable(shards, self._blocks, ranks))
            self._encoder = DeltaEncoder(self._amax_table, base_device if delta else None, bucket_bytes)
            self._delta_sync = DeltaSync(
                ranks, self._pool, self._encoder, self._sender, bucket_bytes, staging_bytes
            )
            self._connect()
        except BaseException:
            self.close()
            raise

    def add_engine(self, engine: Engine) -> None:
        """Waits for one more engine and checks it. The next update sends it every weight."""
        self._require_open()
        count = self._pool.count
        self._senders.append(engine.senders(count, count + 1, self._ranks.size))
        self._pool.add(engine, self._senders[-1])
        try:
            self._connect()
        except BaseException:
            self._pool.remove_last()
            self._senders.pop()
            raise

    @torch.no_grad()
    def update(self, *, full: bool = False, keep_requests: bool = False) -> SyncResult:
        """Brings every engine to the model's weights. After an error none serves mixed weights, and a retry
        heals them.

        Args:
            full: sends every weight, and not only what has changed.
            keep_requests: requests under way go on with the new weights, instead of being aborted.
        """
        self._require_open()
        self._ranks.settle()
        if not self._checks:
            self._connect()
        finish_parameter_gather(self._model)
        self._amax_table.measure()
        probe = self._probe() if "probe" in self._checks else None
        if self._gathered:
            self._packer.prefill()
        try:
            self._pool.on_engines(methodcaller("prepare", probe, keep_requests))
            stats = self._deliver(full) if self._delta_sync.engines else TransferStats()
            paused = stats.paused_at or time.perf_counter()
            if self._gathered:
                self._pool.on_engines(methodcaller("begin"), self._gathered)
                self._send_buckets()
            gaps = self._pool.on_engines(methodcaller("finish", probe)).values()
            self._pool.on_engines(methodcaller("publish", self.version + 1))
        except BaseException as error:
            self._checks, self._published = (), False
            outcome = self._halt(error)
            if isinstance(error, InputError | RunError):
                raise type(error)(f"{error}\n{outcome}") from error.__cause__
            raise
        self.version, self._published = self.version + 1, True
        buckets = self._manifest.buckets if self._gathered else ()
        return SyncResult(
            version=self.version,
            bytes_sent=max([sum(bucket.nbytes for bucket in buckets), *stats.to_engine.values()]),
            transfers=max(len(buckets), stats.rounds),
            checks=self._checks,
            probe_gap=max((gap for gap in gaps if gap is not None), default=None),
            paused_seconds=time.perf_counter() - paused,
            in_full=tuple(index in {*self._gathered, *stats.in_full} for index in range(self._pool.count)),
            bytes_by_rank=tuple(stats.from_rank[rank] for rank in range(self._ranks.size)),
        )

    def sleep(self) -> None:
        """For engines on the trainer's GPUs: they stop serving and free their KV caches, until `wake`.

        They keep their weights, and take updates meanwhile.
        """
        self._on_every_engine("sleep")

    def wake(self) -> None:
        """Call `release` first, and free the trainer's gradients, so that the caches find their room."""
        if not self._published:
            raise InputError("The engines' weights are unproved, so they stay asleep. Call update first.")
        self._on_every_engine("wake")

    def release(self) -> None:
        """Frees the sync's GPU memory until the next update, which still sends only what changed."""
        self._require_open()
        self._encoder.release()
        vars(self).pop("_packer", None)
        torch.cuda.empty_cache()

    def close(self) -> None:
        """Frees the buffers and the connections. The engines go on serving."""
        if not self._closed:
            self._closed = True
            self._sender.close()
            self._pool.close()
            self._ranks.close()
            for holder in ("_packer", "_delta_sync", "_encoder", "_amax_table"):
                vars(self).pop(holder, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_every_engine(self, step: str) -> None:
        """One engine's failure does not keep the others from it."""

        def attempt(engine: Engine) -> RunError | None:
            try:
                return getattr(engine, step)()
            except RunError as error:
                return error

        self._require_open()
        try:
            self._ranks.settle()
            for failure in filter(None, self._pool.on_engines(attempt).values()):
                raise failure
        except BaseException as error:
            self._pool.reset(error)
            raise

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("This sync is closed. Build a new one.")

    def _connect(self) -> None:
        self._checks = ()
        try:
            while not all(self._pool.on_engines(methodcaller("is_up")).values()):
                pass
            checks = self._pool.on_engines(methodcaller("connect", self._manifest))
            direct = [index for index, check in checks.items() if check == "digest"]
            self._delta_sync.connect(direct, self._blocks, self._shard_infos)
            if (gathered := [index for index in checks if index not in direct]) != self._gathered:
                self._ranks.choose_receivers({rank for index in gathered for rank in self._senders[index]})
                self._gathered = gathered
                vars(self).pop("_packer", None)
        except BaseException as error:
            self._pool.reset(error)
            raise
        self._checks = tuple(checks.values())

    def _deliver(self, full: bool) -> TransferStats:
        if not self._delta_sync.begin():
            checks = self._checks
            self._connect()
            if self._checks != checks or not self._delta_sync.begin():
                raise RunError("An engine restarted during the update. Update again.")
        return self._delta_sync.deliver(self._delta and not full)

    @cached_property
    def _packer(self) -> Packer:
        """All ranks build it together."""
        return self._ranks.attempt(
            lambda: Packer(self._amax_table, self._manifest.buckets, self._ranks, self._staging_bytes)
        )

    def _probe(self) -> LogprobCheck:
        measured = self._ranks.attempt(lambda: measure_probe(self._model, self._manifest.vocab_size))
        return LogprobCheck(*next(filter(None, self._ranks.gather(measured))))

    def _send_buckets(self) -> None:
        in_flight: deque[list[Future]] = deque()
        for index in range(len(self._manifest.buckets)):
            if index >= self._packer.buffers:
                self._ranks.settle(in_flight.popleft())
                self._packer.fill(index)
            send = [methodcaller("send", filled) for filled in self._packer.filled[index : index + 1]]
            steps = {engine: step for engine in self._gathered for step in send}
            in_flight.append([*self._pool.start(steps).values()])
        self._ranks.settle([future for futures in in_flight for future in futures])

    def _halt(self, cause: BaseException) -> str:
        self._sender.drop()  # first, to release engine ranks that wait for a message
        refusals = [f" Pausing again failed: {error}" for error in self._pool.halt(cause)]
        return (
            f"Version {self.version + 1} was not published; engines stay paused until an update succeeds."
            + "".join(refusals)
        )
