"""Whether a job fits its model's positions and its GPUs' memory, and which layout would."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.launch.checks import ranks_per_node
from megatron_nvfp4.launch.cluster import Cluster
from megatron_nvfp4.models.memory import Memory, MemoryModel
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.rl.setup.layout_check import check_ranks
from megatron_nvfp4.rl.setup.workload import longest_sequence, workload_of

# The rest goes to CUDA's context, NCCL's buffers and gaps between allocations.
_USABLE_SHARE = 0.92
_MOST_NODES = 256
_OVERRIDE = "Pass --ignore-memory to submit it anyway."


def check_positions(config: RunConfig, shapes: ModelShapes) -> list[str]:
    """Returns a warning if only the longest prompts would pass the limit."""
    positions, response = shapes.text_config.get("max_position_embeddings"), config.rollout.max_new_tokens
    if not isinstance(positions, int) or longest_sequence(config) <= positions:
        return []
    if response >= positions:
        raise InputError(
            f"rollout.max_new_tokens is {response:,}, but the model has {positions:,} positions for a prompt "
            "and its response. Lower it."
        )
    return [
        f"Prompts of more than {positions - response:,} tokens leave no room for a response of {response:,} "
        f"within the model's {positions:,} positions."
    ]


class Fitting:
    def __init__(self, config: RunConfig, cluster: Cluster, shapes: ModelShapes, plan: PrecisionPlan) -> None:
        self._config, self._cluster, self._shapes, self._plan = config, cluster, shapes, plan
        self._model, self._usable = MemoryModel(plan, shapes), _USABLE_SHARE * cluster.memory_gib * 2**30

    def trainer(self, config: RunConfig | None = None) -> Memory:
        config = config or self._config
        return self._model.trainer(workload_of(config, len(self._shapes.layer_names), self._ranks(config)))

    def require_fit(self) -> None:
        room = (
            f"{self._usable / 2**30:,.1f} GiB of the {self._cluster.memory_gib:g} on one {self._cluster.gpu}"
        )
        if (needed := self.trainer()).total > self._usable:
            raise InputError(
                f"The trainer needs about {needed} on each GPU, and can use {room}.\n"
                f"{self._remedy()}\n{_OVERRIDE}"
            )
        job, engine = self._config.job, self._model.engine_bytes(longest_sequence(self._config))
        if job.engine_nodes and engine > job.engine_gpus * self._usable:
            fitting = (
                count for count in _divisors(self._cluster.gpus_per_node) if engine <= count * self._usable
            )
            count = next(fitting, None)
            remedy = f"It fits with --set job.engine_gpus={count}." if count else "No node can hold a server."
            raise InputError(
                f"A server needs about {engine / job.engine_gpus / 2**30:,.1f} GiB on each GPU for its "
                f"weights and one sequence, and can use {room}.\n{remedy}\n{_OVERRIDE}"
            )

    def _ranks(self, config: RunConfig) -> int:
        return config.job.trainer_nodes * ranks_per_node(config, self._cluster)

    def _remedy(self) -> str:
        """The fewest nodes that do, with the fewest changes."""
        now, nodes = self._config.job.trainer_nodes, range(self._config.job.trainer_nodes, _MOST_NODES + 1)
        counts = [count for count in nodes if count == now or count.bit_count() == 1]
        for count in counts[: 1 if self._cluster.scheduler == "local" else None]:
            for changes in sorted(self._changes(count), key=len):
                config = _changed(self._config, changes)
                try:
                    check_ranks(config, self._shapes, self._plan, self._ranks(config))
                except InputError:
                    continue
                if (needed := self.trainer(config).total) <= self._usable:
                    flags = " ".join(f"--set {key}={_spelt(value)}" for key, value in changes.items())
                    return f"It fits, in about {needed / 2**30:,.1f} GiB, with {flags}"
        return "No layout that we tried fits. Lower rollout.max_new_tokens, or sample on engine nodes."

    def _changes(self, nodes: int) -> Iterator[dict[str, Any]]:
        config, per_node = self._config, ranks_per_node(self._config, self._cluster)
        ranks, length, written = nodes * per_node, longest_sequence(config), config.model_dump()
        thrifty: dict[str, Any] = {"job.trainer_nodes": nodes}
        thrifty["optimizer.distributed"] = config.optimizer.name == "adam"
        thrifty["recompute"] = config.optimizer.trainable_layers is None
        if workload_of(config, len(self._shapes.layer_names), ranks).tokens > max(length, 8192):
            thrifty["optimizer.micro_batch_tokens"] = max(length, 8192)
        yield from (_differences(written, changes) for changes in ({"job.trainer_nodes": nodes}, thrifty))
        for pipeline, context, tensor in product(_divisors(ranks), (1, 2, 4, 8), _divisors(per_node)):
            if pipeline > len(self._shapes.layer_names) or ranks % (pipeline * context * tensor):
                continue
            for expert in (size for size in _divisors(ranks // pipeline) if not self._shapes.experts % size):
                sizes = Parallelism(tensor=tensor, context=context, expert=expert, pipeline=pipeline)
                uneven = _uneven_stages(len(self._shapes.layer_names), pipeline)
                layout = {f"parallel.{name}": size for name, size in (sizes.model_dump() | uneven).items()}
                yield _differences(written, thrifty | layout)


def _uneven_stages(layers: int, stages: int) -> dict[str, int]:
    """The last stage takes what is left over, where the layers do not divide."""
    last = layers - (stages - 1) * -(-layers // stages)
    return {"last_stage_layers": last} if layers % stages and last > 0 else {}


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if not number % divisor]


def _differences(written: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    def present(key: str) -> Any:
        section, _, name = key.rpartition(".")
        return (written[section] if section else written)[name]

    return {key: value for key, value in changes.items() if present(key) != value}


def _changed(config: RunConfig, changes: dict[str, Any]) -> RunConfig:
    for key, value in changes.items():
        section, _, name = key.partition(".")
        changed = getattr(config, section).model_copy(update={name: value}) if name else value
        config = config.model_copy(update={section: changed})
    return config


def _spelt(value: object) -> str:
    return "null" if value is None else str(value).lower()
