"""Makes a job one task of a user's own `nemo_run.Experiment`."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.launch.batch_script import batch_log, nemo_run, slurm_executor
from megatron_nvfp4.launch.job import RECORD_VERSION, Job
from megatron_nvfp4.launch.slurm import write_files

if TYPE_CHECKING:
    from nemo_run import Experiment, SlurmExecutor


def add_to_experiment(
    experiment: "Experiment",
    job: Job,
    *,
    name: str = "train",
    dependencies: Sequence[str] = (),
    executor: "SlurmExecutor | None" = None,
) -> str:
    """Writes the job's folder and adds the task. Returns its id, on which later tasks can depend.

    `dependencies` are the ids of earlier tasks. `executor` is `slurm_executor`'s, edited.
    """
    if job.cluster.ssh and job.cluster.pass_env:
        raise InputError(
            "An experiment submits over SSH by itself, so pass_env cannot reach it. Remove pass_env and "
            "export those variables in the roles' `setup`, or run the experiment on the login node."
        )
    executor, folder = executor or slurm_executor(job), job.folder
    write_files(job, executor)
    script, record = (shlex.quote(str(path)) for path in (folder.batch_script, folder.record))
    template = json.dumps({"version": RECORD_VERSION, "id": "%s"}).replace('"%s"', "%s")
    # nemo-run's script only asks for the nodes. Ours then takes its process over, signals included.
    handover = f"\nprintf '{template}\\n' \"$SLURM_JOB_ID\" > {record}\nexec bash {script}"
    tunnel = executor.tunnel
    if job.cluster.ssh and not tunnel.job_dir:
        tunnel = replace(tunnel, job_dir=job.cluster.jobs_folder)
    allocation = replace(
        executor,
        tunnel=tunnel,
        setup_lines=handover,
        job_name_prefix=f"{folder.path.name}.",
        additional_parameters={**(executor.additional_parameters or {}), "output": str(batch_log(job))},
    )
    task = nemo_run().Script(path=script)
    return experiment.add(task, executor=allocation, name=name, dependencies=list(dependencies))
