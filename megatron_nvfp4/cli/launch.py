import logging
import shlex
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from megatron_nvfp4.cli.options import (
    RECIPE_HELP,
    ChangeDataOption,
    ChangeModelOption,
    ChangeRewardOption,
    asked_for,
)
from megatron_nvfp4.cli.output import printable

if TYPE_CHECKING:
    from megatron_nvfp4.launch.slurm import SubmittedJob

_CLUSTER_HELP = "Where the job runs: the path of a cluster config, or a shipped one (local or slurm)."


def launch(
    config: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="What to train: the path of a run config, or a shipped one such as tiny."
        ),
    ],
    cluster: Annotated[str, typer.Option("--cluster", metavar="CLUSTER", help=_CLUSTER_HELP)],
    recipe: Annotated[str | None, typer.Option("--recipe", metavar="RECIPE", help=RECIPE_HELP)] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change one setting, such as job.trainer_nodes=4 or cluster.partition=batch. "
            "You can repeat this option.",
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The folder for the job's scripts, logs and checkpoints. "
            "The default is a new one in the cluster's jobs_folder.",
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the job in --out from its last checkpoint.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait until the job ends, and exit with 1 unless it completes.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Check the job and print its scripts without submitting it. This needs no Slurm.",
        ),
    ] = False,
    ignore_memory: Annotated[
        bool,
        typer.Option("--ignore-memory", help="Start the job even if it is estimated not to fit its GPUs."),
    ] = False,
    change_model: ChangeModelOption = False,
    change_reward: ChangeRewardOption = False,
    change_data: ChangeDataOption = False,
) -> None:
    """Start a training run as a Slurm job, or on this machine.

    The job has trainer nodes, and SGLang nodes if the run config asks for them. Both get the settings that
    the recipe needs. Before anything is queued, this command checks the parallel layout, the GPUs' memory
    and the paths.
    """
    from megatron_nvfp4.launch import plan_job, slurm_executor, submit
    from megatron_nvfp4.launch.batch_script import batch_script, import_nemo_run_without_torch
    from megatron_nvfp4.launch.local import run_locally

    planned = plan_job(
        config,
        cluster,
        recipe=recipe,
        overrides=overrides or (),
        out=out,
        resume=resume,
        ignore_memory=ignore_memory,
        changes=asked_for(model=change_model, reward=change_reward, data=change_data),
    )
    for notice in planned.notices:
        logging.getLogger(__name__).info(notice)
    for warning in planned.warnings:
        logging.getLogger(__name__).warning(warning)
    if planned.memory:
        logging.getLogger(__name__).info("The trainer will need about %s on each GPU.", planned.memory)
    if planned.memory and planned.memory.host:
        on_host = planned.memory.host / 2**30
        logging.getLogger(__name__).info("Each of its ranks will keep %.1f GiB in host memory.", on_host)
    folder, on_slurm = planned.folder, planned.cluster.scheduler == "slurm"
    if on_slurm:
        import_nemo_run_without_torch()
    if dry_run:
        files = {folder.batch_script: batch_script(planned, slurm_executor(planned))} if on_slurm else {}
        files |= {folder.script(role.name): planned.files[folder.script(role.name)] for role in planned.roles}
        files |= {path: text for path, text in planned.files.items() if path.suffix == ".yaml"}
        print("\n".join(f"# ==> {printable(path)} <==\n{text}" for path, text in files.items()), end="")
    elif on_slurm:
        submitted = submit(planned)
        print(f"Submitted job {submitted.id} under recipe {printable(planned.recipe)}.")
        for name in (f"job-{submitted.id}", *(f"{role.name}-{submitted.id}-0" for role in planned.roles)):
            print(f"Log: {folder.logs / name}.log")
        follow = shlex.join([str(folder.path), *(["--cluster", cluster] if planned.cluster.ssh else [])])
        print(f"Follow it with: megatron-nvfp4 job status|logs|wait|cancel {follow}", flush=True)
        if wait:
            _wait(submitted)
    else:
        print(f"Running under recipe {printable(planned.recipe)} in {printable(folder.path)}.", flush=True)
        run_locally(planned)


class Action(StrEnum):
    status = "status"
    logs = "logs"
    wait = "wait"
    cancel = "cancel"


def job(
    action: Annotated[Action, typer.Argument(metavar="status|logs|wait|cancel", help="What to do.")],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The folder that `launch` printed.")],
    cluster: Annotated[
        str | None,
        typer.Option(
            "--cluster",
            metavar="CLUSTER",
            help="The job's cluster config. Give it if the job was submitted over SSH.",
        ),
    ] = None,
    lines: Annotated[int, typer.Option(min=1, help="How many lines to show from the end of each log.")] = 50,
) -> None:
    """Show a Slurm job's state or logs, wait for it, or cancel it."""
    from megatron_nvfp4.launch.batch_script import import_nemo_run_without_torch, tunnel_to
    from megatron_nvfp4.launch.cluster import Cluster, load_cluster
    from megatron_nvfp4.launch.inputs import absolute
    from megatron_nvfp4.launch.job import JobFolder
    from megatron_nvfp4.launch.slurm import Shell, SubmittedJob

    site = load_cluster(cluster) if cluster else Cluster()
    import_nemo_run_without_torch()
    submitted = SubmittedJob(Shell(tunnel_to(site)), JobFolder(absolute("DIR", folder, site.ssh is not None)))
    match action:
        case Action.status:
            print(f"Job {submitted.id} is {submitted.state()}.")
        case Action.logs:
            print(printable(submitted.logs(lines)), end="")
        case Action.wait:
            _wait(submitted)
        case Action.cancel:
            submitted.cancel()
            print(f"Cancelled job {submitted.id}.")


def _wait(submitted: "SubmittedJob") -> None:
    submitted.wait(lambda state: print(f"Job {submitted.id} is {state}.", flush=True))
