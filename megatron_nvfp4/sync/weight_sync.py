"""One call that takes a Megatron model's current weights to rollout engines, and proves that they arrived."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from operator import methodcaller
from typing import Self

import torch
import torch.distributed as dist

from megatron_nvfp4.engines.base import Engine, LogprobCheck, Manifest
from megatron_nvfp4.engines.builtin import InProcessEngine
from megatron_nvfp4.engines.remote import choose
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.models.shapes import ModelSource, describe_model
from megatron_nvfp4.models.support import require_syncable
from megatron_nvfp4.packing.buckets import fill_buckets
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.sync.collectives import Ranks
from megatron_nvfp4.sync.courier import Courier
from megatron_nvfp4.sync.direct import Delivery, DirectSender
from megatron_nvfp4.sync.gather import Packer
from megatron_nvfp4.sync.lanes import Lanes
from megatron_nvfp4.sync.owner import Owner
from megatron_nvfp4.sync.shard_plan import Holding, plan_blocks, shards_to_send
from megatron_nvfp4.sync.survey import Survey
from megatron_nvfp4.trainer.logprobs import measure_probe
from megatron_nvfp4.trainer.quantize.apply import is_bitwise
from megatron_nvfp4.trainer.sites import Model, finish_parameter_gather, language_models


@dataclass(frozen=True, kw_only=True)
class SyncResult:
    """The same on every rank, but for the time."""

    version: int
    bytes_sent: int
    """To the engine that was sent the most. A parcel for several of its ranks counts once for each."""
    transfers: int
    checks: tuple[str, ...]
    """For each engine: `digest`, `checksum`, `probe`, `direct` (copied within this process) or `none`."""
    probe_gap: float | None
    """The largest of the probed engines' mean absolute logprob gaps."""
    paused_seconds: float
    in_full: tuple[bool, ...] = ()
    """For each engine: whether it was sent every weight, and not only what had changed."""
    bytes_by_rank: tuple[int, ...] = ()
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
        self._lanes, self._courier = Lanes(ranks, device), Courier(ranks, device)
        for engine, senders in zip(engines, self._senders, strict=True):
            self._lanes.add(engine, senders)
        self._checks: tuple[str, ...] = ()
        self._gathered: list[int] = []
        """The engines without the plugin. They are sent whole buckets, which rank 0 assembles."""
        self._closed = False
        try:
            shapes = ranks.attempt(lambda: describe_model(hf_config))
            shards = ranks.attempt(lambda: shards_to_send(model, plan, shapes))
            if not all(isinstance(engine, InProcessEngine) for engine in engines):
                require_syncable(plan, shapes)
            self._holdings = ranks.gather([Holding.of(shard) for shard in shards])
            self._blocks = plan_blocks(self._holdings, plan, shapes)
            self._manifest = Manifest(
                plan, shapes, fill_buckets(self._blocks, bucket_bytes), device, is_bitwise(model)
            )
            self._survey = ranks.attempt(lambda: Survey(shards, self._blocks, ranks))
            owner = Owner(self._survey, base_device if delta else None, bucket_bytes)
            self._direct = DirectSender(ranks, self._lanes, owner, self._courier, bucket_bytes, staging_bytes)
            self._connect()
        except BaseException:
            self.close()
            raise

    def add_engine(self, engine: Engine) -> None:
        """Waits for one more engine and checks it. The next update sends it every weight."""
        self._require_open()
        count = self._lanes.count
        self._senders.append(engine.senders(count, count + 1, self._ranks.size))
        self._lanes.add(engine, self._senders[-1])
        try:
            self._connect()
        except BaseException:
            self._lanes.remove_last()
            self._senders.pop()
            raise

    @torch.no_grad()
    def update(self) -> SyncResult:
        """Brings every engine to the model's weights. After an error none serves mixed weights, and a retry
        heals them."""
        self._require_open()
        self._ranks.settle()
        if not self._checks:
            self._connect()
        finish_parameter_gather(self._model)
        self._survey.measure()
        probe = self._probe() if "probe" in self._checks else None
        if self._gathered:
            self._packer.prefill()
        try:
            delivery = self._deliver() if self._direct.engines else Delivery()
            paused = delivery.paused_at or time.perf_counter()
            if self._gathered:
                self._lanes.on_engines(methodcaller("begin"), self._gathered)
                self._send_buckets()
            gaps = self._lanes.on_engines(methodcaller("finish", probe)).values()
            self._lanes.on_engines(methodcaller("publish", self.version + 1))
        except BaseException as error:
            self._checks = ()
            outcome = self._halt(error)
            if isinstance(error, InputError | RunError):
                raise type(error)(f"{error}\n{outcome}") from error.__cause__
            raise
        self.version += 1
        buckets = self._manifest.buckets if self._gathered else ()
        return SyncResult(
            version=self.version,
            bytes_sent=max([sum(bucket.nbytes for bucket in buckets), *delivery.to_engine.values()]),
            transfers=max(len(buckets), delivery.rounds),
            checks=self._checks,
            probe_gap=max((gap for gap in gaps if gap is not None), default=None),
            paused_seconds=time.perf_counter() - paused,
            in_full=tuple(
                index in {*self._gathered, *delivery.in_full} for index in range(self._lanes.count)
            ),
            bytes_by_rank=tuple(delivery.from_rank[rank] for rank in range(self._ranks.size)),
        )

    def close(self) -> None:
        """Frees the buffers and the connections. The engines go on serving."""
        if not self._closed:
            self._closed = True
            self._courier.drop()
            self._lanes.close()
            self._ranks.close()
            for holder in ("_packer", "_direct", "_survey"):
                vars(self).pop(holder, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("This sync is closed. Build a new one.")

    def _connect(self) -> None:
        self._checks = ()
        try:
            while not all(self._lanes.on_engines(methodcaller("is_up")).values()):
                pass
            checks = self._lanes.on_engines(methodcaller("connect", self._manifest))
            direct = [index for index, check in checks.items() if check == "digest"]
            self._direct.connect(direct, self._blocks, self._holdings)
            if (gathered := [index for index in checks if index not in direct]) != self._gathered:
                self._ranks.choose_receivers({rank for index in gathered for rank in self._senders[index]})
                self._packer = self._ranks.attempt(
                    lambda: Packer(self._survey, self._manifest.buckets, self._ranks, self._staging_bytes)
                )
                self._gathered = gathered
        except BaseException as error:
            self._lanes.reset(error)
            raise
        self._checks = tuple(checks.values())

    def _deliver(self) -> Delivery:
        if not self._direct.begin():
            checks = self._checks
            self._connect()
            if self._checks != checks or not self._direct.begin():
                raise RunError("An engine restarted during the update. Update again.")
        return self._direct.deliver(self._delta)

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
            in_flight.append([*self._lanes.start(steps).values()])
        self._ranks.settle([future for futures in in_flight for future in futures])

    def _halt(self, cause: BaseException) -> str:
        self._courier.drop()  # first, to release engine ranks that wait for a parcel
        refusals = [f" Pausing again failed: {error}" for error in self._lanes.halt(cause)]
        return (
            f"Version {self.version + 1} was not published; engines stay paused until an update succeeds."
            + "".join(refusals)
        )
