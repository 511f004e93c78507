"""Each role's command, and the script that starts it on a node."""

import shlex
import sys
from collections.abc import Collection, Sequence

from megatron_nvfp4.launch import placement
from megatron_nvfp4.launch.cluster import Cluster, Software
from megatron_nvfp4.launch.job import JobFolder, Role
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.targets.engine import KEY_VARIABLE


def trainer_role(
    config: RunConfig, cluster: Cluster, folder: JobFolder, env: dict[str, str], changes: Collection[str]
) -> Role:
    job, python = config.job, python_of(cluster.trainer, cluster)
    meeting = ["--master-port", str(cluster.trainer.port)]
    if job.trainer_nodes == 1:
        meeting = ["--standalone", "--local-addr", "127.0.0.1"]
    work = ["train", str(folder.settings), "--recipe", config.recipe, "--out", str(folder.run), "--resume"]
    work += ["--complete-config", *(f"--change-{change}" for change in changes)]
    if job.script:
        work = ["run", "--recipe", config.recipe, "--backend", config.backend]
        work += [*["--allow-split-scales"] * config.allow_split_scales, job.script, *job.script_args]
    torchrun = [
        *(python, "-m", "torch.distributed.run", "--nnodes", str(job.trainer_nodes)),
        *("--nproc-per-node", str(placement.ranks_per_node(config, cluster)), *meeting),
        # On SIGTERM, torchrun would kill its ranks after 30 s, whether or not they have saved.
        *("--signals-to-handle", "SIGINT,SIGHUP,SIGQUIT"),
        # Without `--`, torchrun would take a script's flag that abbreviates one of its own.
        *("-m", "--", "megatron_nvfp4", *work),
    ]
    supervisor = _supervisor("trainer", python, config, cluster, folder) + ["--script"] * bool(job.script)
    command = [*supervisor, "--", *torchrun]
    return Role(name="trainer", nodes=job.trainer_nodes, software=cluster.trainer, env=env, command=command)


def engine_role(
    config: RunConfig, cluster: Cluster, folder: JobFolder, env: dict[str, str], flags: Sequence[str]
) -> Role:
    job, python = config.job, python_of(cluster.engine, cluster)
    checkpoint = job.engine_checkpoint or str(folder.engine_checkpoint)
    supervisor = [*_supervisor("engine", python, config, cluster, folder), "--checkpoint", checkpoint]
    local = cluster.scheduler == "local"
    if cluster.gpus_per_node:
        first = placement.first_engine_gpu(config, cluster)
        gpus = job.engine_gpus // placement.nodes_per_server(config, cluster)
        supervisor += ["--first-gpu", str(first), "--server-gpus", str(gpus)]
    server = [
        *(cluster.engine.sglang_python or python, "-m", cluster.engine.sglang_module),
        *("--model-path", checkpoint, "--host", "127.0.0.1" if local else "0.0.0.0", *flags),
    ]
    command = [*supervisor, "--", *server]
    return Role(
        name="engine",
        nodes=placement.engine_nodes(config),
        software=cluster.engine,
        env=env,
        command=command,
        on_trainer_nodes=config.engine.colocate,
    )


def role_script(role: Role, recipe: str, folder: JobFolder) -> str:
    """Variables are set here, inside any container, so they win over the image's and reach no other role."""
    lines = [f"{name}={shlex.quote(value)}" for name, value in role.env.items()]
    lines.append(shlex.quote(role.command[0]))
    for previous, word in zip(role.command, role.command[1:], strict=False):
        if word.startswith("--") or previous == "--":
            lines.append(shlex.quote(word))
        else:
            lines[-1] += f" {shlex.quote(word)}"
    return "\n".join(
        [
            "#!/bin/bash",
            f"# One {role.name} node, under recipe {recipe!r}.",
            *[f"# The servers take their API key, for every route, from {KEY_VARIABLE}."]
            * (role.name == "engine"),
            "set -eo pipefail",
            f"cd {shlex.quote(str(folder.path))}",
            *filter(None, [role.software.setup.strip()]),
            " \\\n  ".join(["exec env", *lines]) + "\n",
        ]
    )


def python_of(software: Software, cluster: Cluster) -> str:
    return software.python or ("python3" if software.container or cluster.ssh else sys.executable)


def _supervisor(role: str, python: str, config: RunConfig, cluster: Cluster, folder: JobFolder) -> list[str]:
    words = [python, "-m", "megatron_nvfp4.launch.node", role, str(folder.path)]
    if placement.engine_nodes(config):
        words += ["--servers", str(placement.servers_per_node(config, cluster))]
        words += ["--port", str(cluster.engine.port)]
        if (spanned := placement.nodes_per_server(config, cluster)) > 1:
            words += ["--server-nodes", str(spanned)]
    return words + ["--doctor"] * config.job.doctor
