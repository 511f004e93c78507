"""Trains, then exports, in one experiment: python train_then_export.py CONFIG CLUSTER [KEY=VALUE]..."""

import shlex
import sys

import nemo_run as run

from megatron_nvfp4.launch import add_to_experiment, plan_job, slurm_executor

config, cluster, *overrides = sys.argv[1:]
job = plan_job(config, cluster, overrides=overrides)
export = job.run_folder.with_name("export")

one_node = slurm_executor(job)  # any executor will do; this one has the cluster's account and partition
one_node.nodes, one_node.signal, one_node.job_name_prefix = 1, None, "nvfp4."
one_node.container_image = job.cluster.trainer.container
one_node.container_mounts = [f"{export.parent}:{export.parent}", *job.cluster.trainer.mounts]
python = job.cluster.trainer.python or sys.executable
command = [python, "-m", "megatron_nvfp4", "export", str(job.run_folder), str(export)]

with run.Experiment("train-then-export") as experiment:
    training = add_to_experiment(experiment, job)
    experiment.add(run.Script(inline=shlex.join(command)), one_node, name="export", dependencies=[training])
    experiment.run(detach=True)
print(f"The export will be in {export}")
