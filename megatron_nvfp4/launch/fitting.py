"""Whether a job fits its model's positions and its GPUs' memory, and which layout would."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.launch import placement
from megatron_nvfp4.launch.cluster import Cluster
from megatron_nvfp4.launch.server_memory import ServerMemory
from megatron_nvfp4.models.layouts import divisors, layouts
from megatron_nvfp4.models.memory import COMMUNICATOR_BYTES, USABLE_SHARE, Memory, MemoryModel, ServerLayout
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.rl.setup.layout_check import check_ranks
from megatron_nvfp4.rl.setup.workload import longest_sequence, workload_of

_GIB = 2**30
# Guesses. A server beside a trainer has its own context, CUDA graphs and activations, and keeps them asleep.
_SERVER_OVERHEAD = 6 * _GIB
_HOST_BYTES_FOR_A_PROCESS = 4 * _GIB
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
        self._model, self._usable = MemoryModel(plan, shapes), USABLE_SHARE * cluster.memory_gib * _GIB
        self._room = f"{self._usable / _GIB:,.1f} GiB of the {cluster.memory_gib:g} on one {cluster.gpu}"

    def trainer(self, config: RunConfig | None = None) -> Memory:
        config = config or self._config
        layers, engine_ranks = len(self._shapes.layer_names), placement.engine_ranks(config, self._cluster)
        work = workload_of(config, layers, self._ranks(config), engine_ranks)
        if config.engine.colocate:
            weights = self._model.engine_weights(placement.server_layout(config))
            work = replace(work, sleeping_engine_bytes=weights + self._server_overhead(config))
        return self._model.trainer(work)

    def share_for_a_server(self) -> float:
        """Of a GPU, for its weights and KV cache: all that the trainer leaves while the server samples."""
        left = self._usable - self.trainer().while_servers_sample - self._server_overhead(self._config)
        return max(left / (self._cluster.memory_gib * _GIB), 0.01)

    def require_fit(self) -> None:
        if shortage := self._shortage(self._config):
            raise InputError(f"{shortage}\n{self._remedy()}\n{_OVERRIDE}")
        if placement.engine_nodes(self._config) and not self._config.engine.colocate:
            self._require_room_in_servers()

    def _require_room_in_servers(self) -> None:
        job, layout = self._config.job, placement.server_layout(self._config)

        def room(layout: ServerLayout) -> float:
            return ServerMemory(job.engine_args, layout, self._cluster.memory_gib).room

        if (needed := self._server_bytes(layout)) <= room(layout):
            return
        others = (replace(layout, gpus=size) for size in self._server_sizes(_MOST_NODES))
        count = next((other.gpus for other in others if self._server_bytes(other) <= room(other)), None)
        remedy = f"It fits with --set job.engine_gpus={count}" if count else "No server can hold it"
        if (nodes := (count or 0) // self._cluster.gpus_per_node) and job.engine_nodes % nodes:
            remedy += f" --set job.engine_nodes={nodes}"
        if layout.attention_groups > 1:
            remedy += ".\nA lower --max-running-requests in job.engine_args leaves more room"
        raise InputError(
            f"A server needs about {needed / _GIB:,.1f} GiB on each GPU for its weights and one sequence, "
            f"and SGLang would give it {room(layout) / _GIB:,.1f} of the {self._cluster.memory_gib:g} on one "
            f"{self._cluster.gpu}.\n{remedy}.\n{_OVERRIDE}"
        )

    def _server_overhead(self, config: RunConfig) -> int:
        server = ServerMemory(
            config.job.engine_args, placement.server_layout(config), self._cluster.memory_gib
        )
        return _SERVER_OVERHEAD + COMMUNICATOR_BYTES + round(server.padding)

    def _server_bytes(self, layout: ServerLayout) -> int:
        """On each GPU, with one sequence."""
        return self._model.engine_weights(layout) + self._model.engine_cache(
            layout, longest_sequence(self._config)
        )

    def _shortage(self, config: RunConfig) -> str | None:
        """On a trainer's node."""
        needed, ranks = self.trainer(config), placement.ranks_per_node(config, self._cluster)
        if needed.total > self._usable:
            return f"The trainer needs about {needed} on each GPU, and can use {self._room}."
        if config.engine.colocate:
            cache = self._model.engine_cache(placement.server_layout(config), longest_sequence(config))
            sampling = needed.while_servers_sample + needed.sleeping_engine + cache
            if sampling > self._usable:
                return (
                    f"While a server samples one sequence, it and the trainer need about "
                    f"{sampling / _GIB:,.1f} GiB on each GPU, and can use {self._room}."
                )
        on_host = ranks * (needed.host + _HOST_BYTES_FOR_A_PROCESS * (1 + config.engine.colocate))
        if needed.host and on_host > self._cluster.node_memory_gib * _GIB:
            return (
                f"A trainer's node needs about {on_host / _GIB:,.0f} GiB of host memory, and is taken to "
                f"have {self._cluster.node_memory_gib:g}. If it has more, set the cluster's host_memory_gib."
            )
        return None

    def _ranks(self, config: RunConfig) -> int:
        return config.job.trainer_nodes * placement.ranks_per_node(config, self._cluster)

    def _server_sizes(self, nodes: int) -> list[int]:
        per_node = self._cluster.gpus_per_node
        sizes = [*divisors(per_node), *(per_node * count for count in divisors(nodes)[1:])]
        groups, heads = (
            placement.server_layout(self._config).attention_groups,
            self._shapes.formulas().count("heads"),
        )
        return [
            size
            for size in sizes
            if not (self._shapes.experts % size or size % groups or heads * groups % size)
        ]

    def _remedy(self) -> str:
        """The first arrangement that does, with the fewest changes."""
        written = self._config.model_dump()
        for arrangement in self._arrangements():
            tried = (_differences(written, arrangement | more) for more in self._changes(arrangement))
            for changes in sorted(tried, key=len):
                config = _changed(self._config, changes)
                try:
                    if self._shortage(config):
                        continue
                    check_ranks(config, self._shapes, self._plan, self._ranks(config))
                except InputError:
                    continue
                flags = " ".join(f"--set {key}={_spelt(value)}" for key, value in changes.items())
                return f"It fits, in about {self.trainer(config).total / _GIB:,.1f} GiB, with {flags}"
        return "No layout that we tried fits. Lower rollout.max_new_tokens, or sample on engine nodes."

    def _arrangements(self) -> Iterator[dict[str, Any]]:
        """First those on the nodes that the job has, then those on more."""
        config, job, local = self._config, self._config.job, self._cluster.scheduler == "local"
        offloading = [{}, *[{"optimizer.offload": True}] * (config.optimizer.name == "adam")]

        def colocated(nodes: int) -> Iterator[dict[str, Any]]:
            shared = {"engine.colocate": True, "job.trainer_nodes": nodes, "job.engine_nodes": 0}
            for gpus in (size for size in self._server_sizes(nodes) if size >= job.engine_gpus):
                yield from (shared | {"job.engine_gpus": gpus} | more for more in offloading)

        yield from offloading
        can_share = not config.asynchronous.max_staleness and job.engine_plugin is not False
        if placement.engine_nodes(config) and can_share:
            yield from colocated(
                job.trainer_nodes + job.engine_nodes * (not local and not config.engine.colocate)
            )
        for nodes in () if local else range(job.trainer_nodes + 1, _MOST_NODES + 1):
            if nodes.bit_count() == 1:
                yield from colocated(nodes) if config.engine.colocate else [{"job.trainer_nodes": nodes}]

    def _changes(self, arrangement: dict[str, Any]) -> Iterator[dict[str, Any]]:
        config = _changed(self._config, arrangement)
        per_node = placement.ranks_per_node(config, self._cluster)
        ranks, length = self._ranks(config), longest_sequence(config)
        thrifty: dict[str, Any] = {"recompute": config.optimizer.trainable_layers is None}
        if not config.optimizer.offload:
            thrifty["optimizer.distributed"] = config.optimizer.name == "adam"
        if workload_of(config, len(self._shapes.layer_names), ranks).tokens > max(length, 8192):
            thrifty["optimizer.micro_batch_tokens"] = max(length, 8192)
        yield from ({}, thrifty)
        for layout in layouts(self._shapes, ranks, per_node):
            yield thrifty | {f"parallel.{name}": size for name, size in layout.model_dump().items()}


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
