"""Divides an update's samples among the data-parallel replicas, and a replica's into microbatches."""

import heapq
from collections.abc import Sequence
from itertools import batched

from megatron.core import parallel_state

from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.rl.setup.config import Optimizer


def replica_share[T](items: Sequence[T]) -> Sequence[T]:
    return items[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]


def own_microbatches(lengths: list[int], settings: Optimizer, parallel: Parallelism) -> list[Sequence[int]]:
    """The samples of each, by number."""
    if settings.micro_batch_tokens is None:
        return list(batched(replica_share(range(len(lengths))), settings.micro_batch_size))
    replicas = parallel_state.get_data_parallel_world_size()
    # Replicas meet in every expert layer, so all need as many microbatches. Virtual stages need whole rounds.
    multiple = replicas * (parallel.pipeline if parallel.virtual_stages else 1)
    fewest = replicas * parallel.fewest_microbatches
    return list(replica_share(within_budget(lengths, settings.micro_batch_tokens, fewest, multiple)))


def within_budget(lengths: list[int], budget: int, fewest: int, multiple: int) -> list[list[int]]:
    """Evenly filled groups, of which only those with a single sample may pass the budget."""
    count = max(fewest, -(-sum(min(length, budget) for length in lengths) // budget))
    count += -count % multiple
    while True:
        groups = _spread(lengths, count)
        if all(len(group) == 1 or sum(lengths[index] for index in group) <= budget for group in groups):
            return groups
        count += multiple


def _spread(lengths: list[int], count: int) -> list[list[int]]:
    """The longest first, each into the emptiest group."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, number = loads[0]
        groups[number].append(index)
        heapq.heapreplace(loads, (load + lengths[index], number))
    return groups
