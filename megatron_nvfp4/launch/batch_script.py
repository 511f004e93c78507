"""Renders a job's sbatch script with nemo-run's Slurm executor.

nemo-run quotes nothing on an srun line, exports variables for all roles at once, and gives every role the
first one's launcher. So it gets quoted words, and variables and commands stay in each role's own script.
"""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.launch.cluster import GPU_REQUEST, Cluster
from megatron_nvfp4.launch.job import NODES_VARIABLES, Job, Role
from megatron_nvfp4.targets.engine import KEY_VARIABLE

if TYPE_CHECKING:
    from nemo_run import SlurmExecutor

_SECONDS_BETWEEN_POLLS = 2
# Without a container, nemo-run replaces this wherever it stands in the script.
_RUN_DIRECTORY = "/nemo_run"

_SETUP = """
set +vx  # the key must not reach the log
export {key}="${{{key}:-$(head -c 24 /dev/urandom | base64)}}"

stop_request={stop_request}
exit_code={exit_code}
rm -f "$stop_request" "$exit_code"
out_of_time=false
trap 'out_of_time=true; touch "$stop_request"' USR1
trap 'touch "$stop_request"' TERM

should_requeue() {{
    local job
    job=$(scontrol show job "$SLURM_JOB_ID") || return
    # A job that is no longer running was cancelled, or Slurm requeues it itself.
    [[ $job == *JobState=RUNNING* ]] && (( ${{SLURM_RESTART_COUNT:-0}} < {max_requeues} )) &&
        {{ $out_of_time || [[ $job == *PreemptTime=[0-9]* ]]; }}
}}

finish() {{
    local code=$?
    if (( code )) && should_requeue; then
        echo "Stopped early. Requeueing."
        scontrol requeue "$SLURM_JOB_ID" && exit "$code"
    fi
    echo "$code" > "$exit_code"
}}
trap finish EXIT

with_addresses() {{
    for node in "$@"; do
        printf '%s=%s ' "$node" "$(scontrol show node "$node" | grep -o 'NodeAddr=[^ ]*' | cut -d= -f2)"
    done
}}
"""


def nemo_run() -> ModuleType:
    try:
        import nemo_run
    except ImportError as error:
        raise InputError(
            f"Slurm jobs need nemo-run, which cannot be imported ({error}). Install the extra: "
            "pip install 'megatron-nvfp4[launch]'."
        ) from None
    return nemo_run


def import_nemo_run_without_torch() -> None:
    """It imports torch wherever that is installed, only to be able to write its dtypes as YAML."""
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        nemo_run()
    finally:
        del sys.modules["torch"]


def tunnel_to(cluster: Cluster) -> Any:
    if cluster.ssh is None:
        return nemo_run().LocalTunnel(job_dir="")
    identity = cluster.ssh.identity and str(Path(cluster.ssh.identity).expanduser())
    return nemo_run().SSHTunnel(job_dir="", **cluster.ssh.model_dump() | {"identity": identity})


def slurm_executor(job: Job) -> "SlurmExecutor":
    """The executor for the whole job. Change its sbatch options, srun_args or tunnel, then `submit`."""
    cluster, run = job.cluster, nemo_run()
    if cluster.scheduler != "slurm":
        raise InputError("This job was planned for a local cluster. Name a Slurm one, such as 'slurm'.")
    return run.SlurmExecutor(
        account=cluster.account,
        partition=cluster.partition,
        time=cluster.time,
        nodes=job.nodes,
        ntasks_per_node=1,
        # sbatch refuses two requests for GPUs.
        gpus_per_node=None
        if cluster.sbatch.keys() & {"gres", GPU_REQUEST}
        else cluster.gpus_per_node or None,
        signal=f"B:USR1@{cluster.stop_seconds}",
        additional_parameters={
            name.replace("-", "_"): value for name, value in cluster.sbatch.items() if value
        },
        tunnel=tunnel_to(cluster),
        packager=run.Packager(),
        wait_time_for_group_job=0,
        monitor_group_job_wait_time=_SECONDS_BETWEEN_POLLS,
    )


def batch_script(job: Job, executor: "SlurmExecutor") -> str:
    from nemo_run.core.execution.slurm import SlurmBatchRequest

    _require_plain_paths(job)
    _require_own_settings(job, executor)
    merged = executor.merge([_for_role(job, role, executor) for role in job.roles], len(job.roles))
    merged.job_dir, merged.setup_lines = job.folder.files.name, _setup(job, executor.setup_lines)
    return SlurmBatchRequest(
        launch_cmd=sbatch_command(job),
        jobs=[role.name for role in job.roles],
        command_groups=[["bash", shlex.quote(str(job.folder.script(role.name)))] for role in job.roles],
        executor=merged,
        max_retries=0,
        extra_env={},
    ).materialize()


def batch_log(job: Job) -> Path:
    return job.folder.logs / "job-%j.log"


def sbatch_command(job: Job) -> list[str]:
    return ["sbatch", "--requeue", "--parsable", str(job.folder.batch_script)]


def _for_role(job: Job, role: Role, executor: "SlurmExecutor") -> "SlurmExecutor":
    logs, image = job.folder.logs, role.software.container
    mounts = [*(f"{path}:{path}" for path in job.mounted), *role.software.mounts, *executor.container_mounts]
    inherited = [KEY_VARIABLE, *NODES_VARIABLES.values(), *job.cluster.pass_env]
    srun_args = [
        *(
            f"--nodes={role.nodes}",
            f"--ntasks={role.nodes}",
            f'--nodelist="$(IFS=,; echo "${{{role.name}[*]}}")"',
        ),
        # A finished node must not start a clock for one that is still saving.
        "--wait=0",
        "--export=ALL",
        *["--overlap"] * any(other.on_trainer_nodes for other in job.roles),
        # Since Slurm 22.05, srun does not inherit this from sbatch.
        '${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}',
        *map(shlex.quote, executor.srun_args or []),
    ]
    return replace(
        executor,
        container_image=image and shlex.quote(image),
        container_mounts=[shlex.quote(mount) for mount in dict.fromkeys(mounts)],
        container_env=[*inherited, *(executor.container_env or [])],
        srun_args=srun_args,
        tunnel=nemo_run().LocalTunnel(job_dir=shlex.quote(str(job.folder.path))),
        job_name_prefix="unused",  # left out, nemo-run needs an account to make one
        job_details=SimpleNamespace(
            job_name=job.folder.path.name,
            folder=str(logs),
            stdout=batch_log(job),
            stderr=batch_log(job),
            srun_stdout=f"{shlex.quote(str(logs))}/{role.name}-%j-${{SLURM_RESTART_COUNT:-0}}.log",
        ),
    )


def _setup(job: Job, further_lines: str | None) -> str:
    folder, first = job.folder, 0
    lines = [
        f"# Recipe: {job.recipe!r}",
        _SETUP.format(
            key=KEY_VARIABLE,
            stop_request=shlex.quote(str(folder.stop_request)),
            exit_code=shlex.quote(str(folder.exit_code)),
            max_requeues=job.cluster.max_requeues,
        ).strip(),
    ]
    for role in job.roles:
        first = 0 if role.on_trainer_nodes else first
        lines.append(f'{role.name}=("${{nodes[@]:{first}:{role.nodes}}}")')
        lines.append(f'export {NODES_VARIABLES[role.name]}="$(with_addresses "${{{role.name}[@]}}")"')
        first += role.nodes
    return "\n".join(["", *lines, further_lines or ""])


def _require_plain_paths(job: Job) -> None:
    folder = str(job.folder.path)
    if not folder.isprintable() or any(part in folder for part in ("%", "\\", _RUN_DIRECTORY)):
        raise InputError(
            f"Slurm or nemo-run would rewrite the folder {folder!r}. Choose one without %, backslashes, "
            f"line breaks and '{_RUN_DIRECTORY}'."
        )
    if any(role.software.container for role in job.roles):
        for path in job.mounted:
            if any(mark in str(path) for mark in ",:\n"):
                raise InputError(f"A container cannot mount {str(path)!r}. Use a path without ',' and ':'.")


def _require_own_settings(job: Job, executor: "SlurmExecutor") -> None:
    planned = slurm_executor(job)
    fixed = ("nodes", "ntasks_per_node", "env_vars", "launcher", "container_image", "heterogeneous", "array")
    for name in (*fixed, "monitor_group_job", "dependencies", "stderr_to_stdout"):
        if getattr(executor, name) != getattr(planned, name):
            raise InputError(
                f"The executor's {name} was changed, and the job depends on it. Set nodes, variables and "
                "containers in the run and cluster configs, and sbatch options in additional_parameters."
            )
