"""Updates engines that run the serving plugin: each rank sends what it owns, and only what changed."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter, methodcaller

from megatron_nvfp4.engines.http import in_background
from megatron_nvfp4.errors import RunError
from megatron_nvfp4.sync.collectives import ROOT, Ranks
from megatron_nvfp4.sync.delta_encoder import DeltaEncoder
from megatron_nvfp4.sync.destinations import Destinations
from megatron_nvfp4.sync.engine_pool import EnginePool
from megatron_nvfp4.sync.pack_tasks import assign_tasks
from megatron_nvfp4.sync.peer_groups import form_groups
from megatron_nvfp4.sync.shard_plan import ShardInfo
from megatron_nvfp4.transfer.buckets import PackedWeight
from megatron_nvfp4.transfer.digest import MODULUS
from megatron_nvfp4.transfer.message import RegionUpdate
from megatron_nvfp4.transfer.regions import Region
from megatron_nvfp4.transfer.sender import EngineRank, MessageSender, ReceiverInfo, SendRound
from megatron_nvfp4.transfer.update_folders import new_update_id

# Even small changes leave in several rounds, so that engines unpack one while the next is found.
_COMPARED_A_BYTE_SENT = 16
_logger = logging.getLogger(__name__)


@dataclass
class TransferStats:
    to_engine: Counter[int] = field(default_factory=Counter)
    from_rank: Counter[int] = field(default_factory=Counter)
    rounds: int = 0
    in_full: set[int] = field(default_factory=set)
    paused_at: float | None = None


class DeltaSync:
    """All ranks call each method together."""

    def __init__(
        self,
        ranks: Ranks,
        pool: EnginePool,
        encoder: DeltaEncoder,
        sender: MessageSender,
        round_bytes: int,
        staging_bytes: int,
    ) -> None:
        self._ranks, self._pool, self._encoder, self._sender = ranks, pool, encoder, sender
        self._round_bytes, self._staging_bytes = round_bytes, staging_bytes
        self.engines: Mapping[int, ReceiverInfo] = {}
        self._base: str | None = None
        """The update that the owners' base copies hold."""

    def connect(
        self, among: Sequence[int], blocks: Sequence[PackedWeight], shard_infos: Sequence[Sequence[ShardInfo]]
    ) -> None:
        self.engines = self._pool.on_plugins(attrgetter("info"), among)
        if self.engines:
            regions = {index: engine.regions for index, engine in self.engines.items()}
            wanted = (region for ranks in regions.values() for rank in ranks for region in rank)
            tasks = assign_tasks(blocks, shard_infos, wanted, self._round_bytes)[self._ranks.rank]
            self._ranks.attempt(lambda: self._encoder.assign(tasks, Destinations(regions)))
        self._sender.engines = self.engines
        form_groups(self._sender, self._ranks, self._pool)

    def begin(self) -> bool:
        """False if an engine has restarted, and so must be connected to again."""
        self._update = self._ranks.gather(new_update_id())[ROOT]
        self._ranks.attempt(lambda: self._sender.begin(self._update) if self._ranks.rank == ROOT else None)
        self._states = self._pool.on_plugins(methodcaller("begin", self._update), self.engines)
        return not any(state.restarted for state in self._states.values())

    def deliver(self, differences: bool) -> TransferStats:
        """Leaves the engines paused, holding exactly the trainer's bytes."""
        base, self._base, stats = self._base if differences else None, None, TransferStats()
        bases = {index: base if state.holds == base else None for index, state in self._states.items()}
        wrong = self._transfer(bases, stats)
        if wrong and all(bases[index] for index in wrong):
            for index in wrong if self._ranks.rank == ROOT else ():
                _logger.warning("%s Its weights had changed by themselves, so all are sent.", wrong[index])
            self._pool.on_plugins(methodcaller("begin", self._update), wrong)
            wrong = self._transfer(dict.fromkeys(wrong), stats)
        if wrong:
            raise RunError(f"{next(iter(wrong.values()))} Update again; if that fails too, restart it.")
        self._base = self._update
        self._sender.tidy(self._update)
        return stats

    def _transfer(self, bases: Mapping[int, str | None], stats: TransferStats) -> dict[int, str]:
        """Returns what is wrong with each engine whose digests differ."""
        stats.in_full |= {index for index in bases if bases[index] is None}
        room = min(filter(None, [self._staging_bytes, *(self._states[index].room for index in bases)]))
        rounds, waiting = self._rounds(bases), Counter[EngineRank]()
        under_way: list[Future] = []
        while True:
            # The next round is packed while the one before travels.
            send_round, last = self._ranks.attempt(lambda: next(rounds, (SendRound(), True)))
            self._ranks.settle(under_way)
            posted = self._ranks.gather((dict(send_round.handles), send_round.sent, last))
            for rank, (handles, sent, _) in enumerate(posted):
                stats.to_engine += sent
                stats.from_rank[rank] += sent.total()
                waiting.update({to: sum(handle["size"] for handle in handles[to]) for to in handles})
            if max(waiting.values(), default=0) > room:
                self._pause(stats)
            steps = {
                index: methodcaller(
                    "receive",
                    [[handle for handles, _, _ in posted for handle in handles.get(to, ())] for to in ranks],
                    stats.paused_at is not None,
                )
                for index in bases
                for ranks in [[(index, rank) for rank in range(len(self.engines[index].regions))]]
            }
            under_way = [*self._pool.start_on_plugins(steps).values()]
            under_way.append(in_background(partial(self._send, send_round)))
            stats.rounds += 1
            if all(last for _, _, last in posted):
                break
        expected: Counter[Region] = Counter()
        for share in self._ranks.gather(self._ranks.attempt(self._encoder.digests)):
            expected.update(share)
        self._ranks.settle(under_way)
        self._pause(stats)
        commits = {index: methodcaller("commit", base) for index, base in bases.items()}
        found = self._pool.results(self._pool.start_on_plugins(commits))
        verdicts = {index: _mismatch(self.engines[index], found[index], expected) for index in found}
        return {index: verdict for index, verdict in verdicts.items() if verdict}

    def _send(self, send_round: SendRound) -> SendRound:
        """The future keeps the messages alive until the round is settled."""
        self._sender.send(send_round)
        return send_round

    def _rounds(self, bases: Mapping[int, str | None]) -> Iterator[tuple[SendRound, bool]]:
        """This rank's rounds, each with whether it is the last."""
        pending: dict[frozenset[EngineRank], list[RegionUpdate]] = defaultdict(list)
        size = 0
        for routed, data, smallest in self._encoder.pack(compare=any(bases.values())):
            wanting = frozenset(to for to in routed.engine_ranks if to[0] in bases)
            following = frozenset(to for to in wanting if bases[to[0]] and smallest is not data)
            for engine_ranks, content in ((wanting - following, data), (following, smallest)):
                if engine_ranks and content.nbytes:
                    weight = max(content.nbytes, data.nbytes // _COMPARED_A_BYTE_SENT)
                    if size and size + weight > self._round_bytes:
                        yield self._sender.prepare(self._update, pending), False
                        pending, size = defaultdict(list), 0
                    pending[engine_ranks].append(RegionUpdate(routed.region, content))
                    size += weight
        yield self._sender.prepare(self._update, pending), True

    def _pause(self, stats: TransferStats) -> None:
        if stats.paused_at is None:
            stats.paused_at = time.perf_counter()
            self._pool.on_engines(methodcaller("begin"), self.engines)


def _mismatch(engine: ReceiverInfo, found: list[list[int]], expected: Mapping[Region, int]) -> str | None:
    wrong = [
        (rank, region)
        for rank, (regions, digests) in enumerate(zip(engine.regions, found, strict=True))
        for region, digest in zip(regions, digests, strict=True)
        if digest != expected[region] % MODULUS
    ]
    if not wrong:
        return None
    return (
        f"{engine.name} does not hold the trainer's bytes: {len(wrong)} of {sum(map(len, found))} digests "
        f"differ, first that of {wrong[0][1].name} on its rank {wrong[0][0]}."
    )
