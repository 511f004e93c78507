"""Shares a model out among the ranks that hold it, so that each sends about as much as the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from megatron_nvfp4.models.weight_names import WeightId
from megatron_nvfp4.sync.shard_plan import ShardInfo
from megatron_nvfp4.transfer.buckets import PackedWeight
from megatron_nvfp4.transfer.regions import Region

# No block of any format is taller.
_ROW_MULTIPLE = 32
_TASKS_A_RANK = 8


class PackTask(NamedTuple):
    """Some rows of one shard of a weight, or of a run of experts. It is packed in one go."""

    block: PackedWeight
    shard: int
    rows: range

    @property
    def nbytes(self) -> int:
        return self.block.nbytes * len(self.rows) // (len(self.block.owners) * self.block.shard_shape[0])


def assign_tasks(
    blocks: Sequence[PackedWeight],
    shard_infos: Sequence[Sequence[ShardInfo]],
    wanted: Iterable[Region],
    most_bytes: int,
) -> list[list[PackTask]]:
    """Each rank's tasks. `wanted` has a region once for each engine rank that holds it.

    Packed and unpacked weights are balanced apart, since far more of the latter's bytes change in a step.
    """
    replicas: dict[tuple[WeightId, int], list[int]] = defaultdict(list)
    for rank, held in enumerate(shard_infos):
        for info in held:
            replicas[info.weight, info.index].append(rank)
    copies = _copies(wanted)
    shares: list[list[PackTask]] = [[] for _ in shard_infos]
    for packed in (True, False):
        alike = [block for block in blocks if (block.format is not None) == packed]
        fair = sum(block.nbytes for block in alike) // (len(shard_infos) * _TASKS_A_RANK)
        most = most_bytes if len(shard_infos) == 1 else min(most_bytes, fair)
        choices = [
            (replicas[block.weight, task.shard], task.nbytes * copies[next(iter(block.parts))], task)
            for block in alike
            for task in _tasks(block, most)
        ]
        load = [0.0] * len(shard_infos)
        # Those with the fewest holders first, so that the others can make up for them.
        for ranks, traffic, task in sorted(choices, key=lambda choice: (len(choice[0]), -choice[1])):
            rank = min(ranks, key=load.__getitem__)
            load[rank] += traffic
            shares[rank].append(task)
    return shares


def _copies(wanted: Iterable[Region]) -> dict[str, float]:
    """How many engine ranks receive an average byte of each tensor."""
    received: Counter[str] = Counter()
    distinct: Counter[str] = Counter()
    for region, ranks in Counter(wanted).items():
        received[region.name] += region.nbytes * ranks
        distinct[region.name] += region.nbytes
    return {name: size / distinct[name] for name, size in received.items()}


def _tasks(block: PackedWeight, most_bytes: int) -> Iterator[PackTask]:
    rows, shards = block.shard_shape[0], len(block.owners)
    for run in block.cut(most_bytes * shards):
        step = max(rows * most_bytes * shards // run.nbytes // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
        for shard in range(shards):
            for first in range(0, rows, step):
                yield PackTask(run, shard, range(first, min(first + step, rows)))
