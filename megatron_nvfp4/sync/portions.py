"""Shares a model out among the ranks that hold it, so that each sends about as much as the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from megatron_nvfp4.models.weight_names import WeightId
from megatron_nvfp4.packing.buckets import PackedWeight
from megatron_nvfp4.packing.windows import Window
from megatron_nvfp4.sync.shard_plan import Holding

# No block of any format is taller.
_ROW_MULTIPLE = 32
_PORTIONS_A_RANK = 8


class Portion(NamedTuple):
    """Some rows of one shard of a weight, or of a run of experts. It is packed in one go."""

    block: PackedWeight
    shard: int
    rows: range

    @property
    def nbytes(self) -> int:
        return self.block.nbytes * len(self.rows) // (len(self.block.owners) * self.block.shard_shape[0])


def share_out(
    blocks: Sequence[PackedWeight],
    holdings: Sequence[Sequence[Holding]],
    wanted: Iterable[Window],
    most_bytes: int,
) -> list[list[Portion]]:
    """Each rank's portions. `wanted` has a window once for each engine rank that holds it.

    Packed and unpacked weights are balanced apart, since far more of the latter's bytes change in a step.
    """
    replicas: dict[tuple[WeightId, int], list[int]] = defaultdict(list)
    for rank, held in enumerate(holdings):
        for holding in held:
            replicas[holding.weight, holding.index].append(rank)
    copies = _copies(wanted)
    shares: list[list[Portion]] = [[] for _ in holdings]
    for packed in (True, False):
        alike = [block for block in blocks if (block.format is not None) == packed]
        fair = sum(block.nbytes for block in alike) // (len(holdings) * _PORTIONS_A_RANK)
        most = most_bytes if len(holdings) == 1 else min(most_bytes, fair)
        choices = [
            (replicas[block.weight, portion.shard], portion.nbytes * copies[next(iter(block.parts))], portion)
            for block in alike
            for portion in _portions(block, most)
        ]
        load = [0.0] * len(holdings)
        # Those with the fewest holders first, so that the others can make up for them.
        for ranks, traffic, portion in sorted(choices, key=lambda choice: (len(choice[0]), -choice[1])):
            rank = min(ranks, key=load.__getitem__)
            load[rank] += traffic
            shares[rank].append(portion)
    return shares


def _copies(wanted: Iterable[Window]) -> dict[str, float]:
    """How many engine ranks receive an average byte of each tensor."""
    received: Counter[str] = Counter()
    distinct: Counter[str] = Counter()
    for window, ranks in Counter(wanted).items():
        received[window.name] += window.nbytes * ranks
        distinct[window.name] += window.nbytes
    return {name: size / distinct[name] for name, size in received.items()}


def _portions(block: PackedWeight, most_bytes: int) -> Iterator[Portion]:
    rows, shards = block.shard_shape[0], len(block.owners)
    for run in block.cut(most_bytes * shards):
        step = max(rows * most_bytes * shards // run.nbytes // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
        for shard in range(shards):
            for first in range(0, rows, step):
                yield Portion(run, shard, range(first, min(first + step, rows)))
