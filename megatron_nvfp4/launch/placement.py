"""How many ranks and servers a job has, and on which nodes and GPUs."""

import math
from collections.abc import Sequence

from megatron_nvfp4.audit.engine_flags import ATTENTION_GROUPS_FLAGS, in_full
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.launch.cluster import Cluster
from megatron_nvfp4.models.memory import ServerLayout
from megatron_nvfp4.rl.setup.config import RunConfig


def engine_nodes(config: RunConfig) -> int:
    """Those on which the job starts servers. With `engine.colocate`, they are the trainer's."""
    shared = config.engine.colocate and not config.engine.urls
    return config.job.trainer_nodes if shared else config.job.engine_nodes


def splits_a_node(config: RunConfig, cluster: Cluster) -> bool:
    """On one machine, the servers otherwise get the GPUs that the trainer leaves."""
    return cluster.scheduler == "local" and bool(engine_nodes(config)) and not config.engine.colocate


def ranks_per_node(config: RunConfig, cluster: Cluster) -> int:
    job, parallel = config.job, config.parallel
    if not cluster.gpus_per_node:
        return job.ranks_per_node or math.lcm(parallel.fewest_ranks, job.trainer_nodes) // job.trainer_nodes
    shared = job.engine_gpus if splits_a_node(config, cluster) else 0
    free = cluster.gpus_per_node - shared
    if (job.ranks_per_node or 1) > free:
        raise InputError(
            f"A node has {cluster.gpus_per_node} GPUs, too few for {job.ranks_per_node or 1} trainer rank(s)"
            f"{f' and an engine of {shared}' if shared else ''}. Lower job.ranks_per_node."
        )
    return job.ranks_per_node or free


def first_engine_gpu(config: RunConfig, cluster: Cluster) -> int:
    return ranks_per_node(config, cluster) if splits_a_node(config, cluster) else 0


def server_layout(config: RunConfig) -> ServerLayout:
    return ServerLayout(config.job.engine_gpus, attention_groups(config.job.engine_args))


def attention_groups(flags: Sequence[str]) -> int:
    launch = in_full(Launch(source="job.engine_args", words=list(flags)))
    return launch.number(*ATTENTION_GROUPS_FLAGS, default=1)


def nodes_per_server(config: RunConfig, cluster: Cluster) -> int:
    gpus, nodes = config.job.engine_gpus, engine_nodes(config)
    count = config.job.nodes_per_server or -(-gpus // (cluster.gpus_per_node or gpus))
    if gpus % count or nodes % count:
        setting = "job.trainer_nodes" if config.engine.colocate else "job.engine_nodes"
        raise InputError(
            f"A server spans {count} nodes, which must divide job.engine_gpus ({gpus}) and {setting} "
            f"({nodes}). Change one of them."
        )
    return count


def servers_per_node(config: RunConfig, cluster: Cluster) -> int:
    """Of a server that spans nodes, each has a part."""
    if not (cluster.gpus_per_node and engine_nodes(config)):
        return 1
    free = cluster.gpus_per_node - first_engine_gpu(config, cluster)
    spanned = nodes_per_server(config, cluster)
    if spanned > 1 and config.job.engine_gpus > spanned * free:
        raise InputError(f"{spanned} nodes have fewer GPUs than job.engine_gpus. Raise job.nodes_per_server.")
    if spanned == 1 and free % config.job.engine_gpus:
        raise InputError(
            f"job.engine_gpus is {config.job.engine_gpus}, which does not divide the {free} GPUs that the "
            "engines have on a node. Choose a divisor."
        )
    return free // config.job.engine_gpus if spanned == 1 else 1


def engine_ranks(config: RunConfig, cluster: Cluster) -> int:
    if not (nodes := engine_nodes(config)):
        return 0
    servers = nodes * servers_per_node(config, cluster) // nodes_per_server(config, cluster)
    return servers * config.job.engine_gpus
