"""Updates engines that run the serving plugin: each rank sends what it owns, and only what changed."""

import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter, methodcaller

from megatron_nvfp4.engines.http import in_background
from megatron_nvfp4.engines.plugin import Reception
from megatron_nvfp4.errors import RunError
from megatron_nvfp4.packing.buckets import PackedWeight
from megatron_nvfp4.packing.digest import MODULUS
from megatron_nvfp4.packing.parcel import Item
from megatron_nvfp4.packing.windows import Window
from megatron_nvfp4.sync.collectives import ROOT, Ranks
from megatron_nvfp4.sync.courier import Consignment, Courier
from megatron_nvfp4.sync.lanes import Lanes
from megatron_nvfp4.sync.owner import Owner
from megatron_nvfp4.sync.pieces import Audience, Recipient
from megatron_nvfp4.sync.portions import share_out
from megatron_nvfp4.sync.shard_plan import Holding

# Even small changes leave in several rounds, so that engines unpack one while the next is found.
_COMPARED_A_BYTE_SENT = 16
_logger = logging.getLogger(__name__)


@dataclass
class Delivery:
    to_engine: Counter[int] = field(default_factory=Counter)
    from_rank: Counter[int] = field(default_factory=Counter)
    rounds: int = 0
    in_full: set[int] = field(default_factory=set)
    paused_at: float | None = None


class DirectSender:
    """All ranks call each method together."""

    def __init__(
        self, ranks: Ranks, lanes: Lanes, owner: Owner, courier: Courier, round_bytes: int, staging_bytes: int
    ) -> None:
        self._ranks, self._lanes, self._owner, self._courier = ranks, lanes, owner, courier
        self._round_bytes, self._staging_bytes = round_bytes, staging_bytes
        self.engines: Mapping[int, Reception] = {}
        self._base: str | None = None
        """The update that the owners' base copies hold."""

    def connect(
        self, among: Sequence[int], blocks: Sequence[PackedWeight], holdings: Sequence[Sequence[Holding]]
    ) -> None:
        self.engines = self._lanes.on_plugins(attrgetter("reception"), among)
        if self.engines:
            windows = {index: engine.windows for index, engine in self.engines.items()}
            wanted = (window for ranks in windows.values() for rank in ranks for window in rank)
            portions = share_out(blocks, holdings, wanted, self._round_bytes)[self._ranks.rank]
            self._ranks.attempt(lambda: self._owner.assign(portions, Audience(windows)))
        self._courier.connect(self.engines, self._lanes)

    def begin(self) -> bool:
        """False if an engine has restarted, and so must be connected to again."""
        self._update = self._ranks.gather(uuid.uuid4().hex[:16])[ROOT]
        self._states = self._lanes.on_plugins(methodcaller("begin", self._update), self.engines)
        return not any(state.restarted for state in self._states.values())

    def deliver(self, differences: bool) -> Delivery:
        """Leaves the engines paused, holding exactly the trainer's bytes."""
        base, self._base, delivery = self._base if differences else None, None, Delivery()
        bases = {index: base if state.holds == base else None for index, state in self._states.items()}
        wrong = self._transfer(bases, delivery)
        if wrong and all(bases[index] for index in wrong):
            for index in wrong if self._ranks.rank == ROOT else ():
                _logger.warning("%s Its weights had changed by themselves, so all are sent.", wrong[index])
            self._lanes.on_plugins(methodcaller("begin", self._update), wrong)
            wrong = self._transfer(dict.fromkeys(wrong), delivery)
        if wrong:
            raise RunError(f"{next(iter(wrong.values()))} Update again; if that fails too, restart it.")
        self._base = self._update
        self._courier.tidy(self._update)
        return delivery

    def _transfer(self, bases: Mapping[int, str | None], delivery: Delivery) -> dict[int, str]:
        """Returns what is wrong with each engine whose digests differ."""
        delivery.in_full |= {index for index in bases if bases[index] is None}
        room = min(filter(None, [self._staging_bytes, *(self._states[index].room for index in bases)]))
        outboxes, waiting = self._outboxes(bases), Counter[Recipient]()
        under_way: list[Future] = []
        while True:
            # The next round is packed while the one before travels.
            consignment, last = self._ranks.attempt(lambda: next(outboxes, (Consignment(), True)))
            self._ranks.settle(under_way)
            posted = self._ranks.gather((dict(consignment.tickets), consignment.sent, last))
            for rank, (tickets, sent, _) in enumerate(posted):
                delivery.to_engine += sent
                delivery.from_rank[rank] += sent.total()
                waiting.update({to: sum(ticket["size"] for ticket in tickets[to]) for to in tickets})
            if max(waiting.values(), default=0) > room:
                self._pause(delivery)
            steps = {
                index: methodcaller(
                    "receive",
                    [[ticket for tickets, _, _ in posted for ticket in tickets.get(to, ())] for to in ranks],
                    delivery.paused_at is not None,
                )
                for index in bases
                for ranks in [[(index, rank) for rank in range(len(self.engines[index].windows))]]
            }
            under_way = [*self._lanes.start_on_plugins(steps).values()]
            under_way.append(in_background(partial(self._send, consignment)))
            delivery.rounds += 1
            if all(last for _, _, last in posted):
                break
        expected: Counter[Window] = Counter()
        for share in self._ranks.gather(self._ranks.attempt(self._owner.digests)):
            expected.update(share)
        self._ranks.settle(under_way)
        self._pause(delivery)
        commits = {index: methodcaller("commit", base) for index, base in bases.items()}
        found = self._lanes.results(self._lanes.start_on_plugins(commits))
        verdicts = {index: _mismatch(self.engines[index], found[index], expected) for index in found}
        return {index: verdict for index, verdict in verdicts.items() if verdict}

    def _send(self, consignment: Consignment) -> Consignment:
        """The future keeps the parcels alive until the round is settled."""
        self._courier.send(consignment)
        return consignment

    def _outboxes(self, bases: Mapping[int, str | None]) -> Iterator[tuple[Consignment, bool]]:
        """This rank's rounds, each with whether it is the last."""
        outbox: dict[frozenset[Recipient], list[Item]] = defaultdict(list)
        size = 0
        for piece, data, smallest in self._owner.pack(compare=any(bases.values())):
            wanting = frozenset(to for to in piece.recipients if to[0] in bases)
            following = frozenset(to for to in wanting if bases[to[0]] and smallest is not data)
            for recipients, content in ((wanting - following, data), (following, smallest)):
                if recipients and content.nbytes:
                    weight = max(content.nbytes, data.nbytes // _COMPARED_A_BYTE_SENT)
                    if size and size + weight > self._round_bytes:
                        yield self._courier.consign(self._update, outbox), False
                        outbox, size = defaultdict(list), 0
                    outbox[recipients].append(Item(piece.window, content))
                    size += weight
        yield self._courier.consign(self._update, outbox), True

    def _pause(self, delivery: Delivery) -> None:
        if delivery.paused_at is None:
            delivery.paused_at = time.perf_counter()
            self._lanes.on_engines(methodcaller("begin"), self.engines)


def _mismatch(engine: Reception, found: list[list[int]], expected: Mapping[Window, int]) -> str | None:
    wrong = [
        (rank, window)
        for rank, (windows, digests) in enumerate(zip(engine.windows, found, strict=True))
        for window, digest in zip(windows, digests, strict=True)
        if digest != expected[window] % MODULUS
    ]
    if not wrong:
        return None
    return (
        f"{engine.name} does not hold the trainer's bytes: {len(wrong)} of {sum(map(len, found))} digests "
        f"differ, first that of {wrong[0][1].name} on its rank {wrong[0][0]}."
    )
