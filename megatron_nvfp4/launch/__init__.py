"""Turns a run config, a cluster config and a recipe into a job. No torch; nemo-run loads on first use."""

from megatron_nvfp4.launch.batch_script import slurm_executor
from megatron_nvfp4.launch.experiment import add_to_experiment
from megatron_nvfp4.launch.planning import plan_job
from megatron_nvfp4.launch.slurm import submit

__all__ = ["add_to_experiment", "plan_job", "slurm_executor", "submit"]
