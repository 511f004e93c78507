"""From the user's files to a checked job. Nothing is written here."""

import json
import os
import re
import secrets
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import yaml

from megatron_nvfp4.audit import audit
from megatron_nvfp4.audit.engine_flags import flag_values
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.checkpoints.record import refuse_other_recipe
from megatron_nvfp4.errors import InputError, Refusal
from megatron_nvfp4.files.hub import local_model_folder
from megatron_nvfp4.launch import checks, placement, roles
from megatron_nvfp4.launch.cluster import OVERRIDE_PREFIX, Cluster, load_cluster
from megatron_nvfp4.launch.fitting import Fitting, check_positions
from megatron_nvfp4.launch.inputs import Inputs, absolute
from megatron_nvfp4.launch.job import Job, JobFolder
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.support import require_syncable
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.bitwise import notice_of, reason_against_bitwise
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.rl.setup.fingerprints import fingerprints
from megatron_nvfp4.rl.setup.layout_check import check_layout
from megatron_nvfp4.rl.setup.resuming import SavedRun
from megatron_nvfp4.rl.setup.saved_settings import command_line_record, differences, requested_settings
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.engine import nccl_variables
from megatron_nvfp4.targets.limits import NO_PREFILL_GRAPHS, Engine
from megatron_nvfp4.targets.megatron import plugin_settings
from megatron_nvfp4.targets.settings import BACKEND_VARIABLE, RECIPE_VARIABLE, Request, Settings
from megatron_nvfp4.targets.sglang import ROUTES_FLAG
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.rewards import find_reward


def plan_job(
    config: str | os.PathLike[str],
    cluster: str | os.PathLike[str],
    *,
    recipe: str | None = None,
    overrides: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    ignore_memory: bool = False,
    changes: Collection[str] = (),
) -> Job:
    """Checks layout, hardware, paths and both roles' settings, and renders the roles' scripts.

    Args:
        config, cluster, recipe: each a shipped name or a path.
        overrides: `key=value` for the run config, and `cluster.key=value` for the cluster's.
        out: the job's folder. Left out: a new one in the cluster's `jobs_folder`.
        resume: continue the run in `out`.
        ignore_memory: plan the job even if it is estimated not to fit its GPUs.
        changes: which of `model`, `reward` and `data` may differ from the resumed run's.
    """
    if resume and out is None:
        raise InputError("--resume needs the job's folder. Name it with --out.")
    site = load_cluster(cluster, overrides)
    stored = JobFolder(absolute("--out", out, False)).settings if resume and out and not site.ssh else None
    own = [override for override in overrides if not override.startswith(OVERRIDE_PREFIX)]
    requested = requested_settings(stored if stored and stored.exists() else None, config, own, recipe=recipe)
    written = requested.config
    if not (written.checkpoints.save or written.job.script):  # each attempt would start over
        site = site.model_copy(update={"max_requeues": 0})
    checks.check_roles(written, site)
    shapes, plan = _check_model(written, site)
    checks.check_hardware(written, site, plan)
    checks.check_registrations(written, plan)
    folder = _job_folder(site, plan.recipe.name, out)
    if saved := None if site.ssh else SavedRun.latest(RunFolder(folder.run)):
        refuse_other_recipe(saved.checkpoint, plan)

    written, without_bitwise = _decide_bitwise(written, site, shapes, plan, saved.config if saved else None)

    request = Request(plan=plan, shapes=shapes, engine_gpus=written.job.engine_gpus, folder=folder.files)
    plugin, inputs = plugin_settings(request), Inputs(folder, remote=site.ssh is not None)
    run = inputs.settle(written).model_copy(update={"recipe": plugin.env[RECIPE_VARIABLE]})
    if not (site.ssh or run.job.script):
        prompts = _local_prompts(written)
        if saved:  # the nodes compare what cannot be read from here
            saved.require_same_settings(run)
            found = fingerprints(run, local_model_folder(run.model), prompts)
            saved.compare(run, found, changes, reward_reads_row=False)
    files = {folder.files / name: text for name, text in plugin.files.items()}

    nccl = nccl_variables(site.gpu) if run.engine.kind == "sglang" else {}
    trainer_env = nccl | _variables("trainer", site.trainer.env | run.job.trainer_env, plugin.env)
    trainer = Launch(
        source="the trainer",
        env=trainer_env,
        words=run.job.script_args,
        files={str(path): text for path, text in files.items()},
    )
    job_roles, engine, rollout = (
        [roles.trainer_role(run, site, folder, trainer_env, changes)],
        Settings(),
        None,
    )
    fitting = Fitting(written, site, shapes, plan) if site.gpu and not written.job.script else None
    if placement.engine_nodes(run):
        through_plugin = checks.serves_through_plugin(run, site, plan)
        checks.check_engine_flags(run.job.engine_args, through_plugin, plan)
        checks.check_server_layout(server := placement.server_layout(run), shapes)
        request = replace(request, attention_groups=server.attention_groups if through_plugin else 1)
        engine = emit("sglang", replace(request, plugin=through_plugin, bitwise=run.bitwise is True))
        implied = {name: value for name, value in engine.env.items() if name not in nccl}
        engine_env = nccl | _variables("engine", site.engine.env | run.job.engine_env, implied)
        checks.check_same_nccl_settings(trainer_env, engine_env)
        words = [*engine.args, *[ROUTES_FLAG] * run.rollout.replay_routing]
        if run.engine.colocate and site.gpu:
            words += ["--enable-memory-saver"]
            words += ["--mem-fraction-static", f"{fitting.share_for_a_server():.2f}"] if fitting else []
        words += run.job.engine_args
        words += ["--trust-remote-code"] * (run.trust_remote_code and "--trust-remote-code" not in words)
        rollout = Launch(source="job.engine_args", env=engine_env, words=words)
        job_roles.append(roles.engine_role(run, site, folder, engine_env, rollout.words))
    export = Path(run.job.engine_checkpoint or folder.engine_checkpoint)
    exported = rollout and not site.ssh and (export / "config.json").exists()
    cautions = require_agreement(shapes, plan, trainer, rollout, [export] if exported else [])

    cautions += without_bitwise
    cautions += [*checks.unexpanded_values(written, site), *checks.unset_variables(site)]
    if not written.job.script:
        cautions += check_positions(written, shapes)
    if fitting and not ignore_memory:
        fitting.require_fit()

    settings = run.model_dump(exclude={"job"}, exclude_none=True)
    settings["data"] = run.data.model_dump()  # a null there is not always the default
    files[folder.settings] = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    job = run.job.model_dump(exclude_defaults=True)
    files[folder.command_line] = command_line_record(requested.command_line, job=job)
    files[folder.planned_model] = json.dumps(shapes.config, indent=2) + "\n"
    for role in job_roles:
        files[folder.script(role.name)] = roles.role_script(role, plan.recipe.name, folder)
    notices = [f"Changing {one}." for one in differences(requested.earlier or run, run)]
    if requested.kept:
        notices.append(f"Keeping what earlier commands set: {', '.join(requested.kept)}.")
    # A script imports its neighbours.
    mounted = [path.parent if key == "job.script" else path for key, path in inputs.required.items()]
    return Job(
        recipe=plan.recipe.name,
        cluster=site,
        folder=folder,
        roles=job_roles,
        files=files | inputs.copies,
        inputs=inputs.required,
        mounted=[folder.path, *mounted],
        resume=resume,
        command_line=requested.command_line,
        notices=notices,
        warnings=list(dict.fromkeys([*engine.warnings, *cautions])),
        memory=fitting.trainer() if fitting else None,
    )


def require_agreement(
    shapes: ModelShapes,
    plan: PrecisionPlan,
    trainer: Launch | None,
    rollout: Launch | None,
    checkpoints: Sequence[Path],
) -> list[str]:
    """Raises the audit's errors, and returns its warnings."""
    report = audit(shapes, recipe=plan.recipe, trainer=trainer, rollout=rollout, checkpoint_paths=checkpoints)
    if report.failed:
        errors = [finding.message for finding in report.findings if finding.severity == "error"]
        raise InputError("\n".join([f"The job's settings fail the audit for '{plan.recipe.name}':", *errors]))
    return [finding.message for finding in report.findings]


def _decide_bitwise(
    config: RunConfig, cluster: Cluster, shapes: ModelShapes, plan: PrecisionPlan, earlier: RunConfig | None
) -> tuple[RunConfig, list[str]]:
    """A job's servers start before the trainer, so `auto` is decided here. It comes with any warning."""
    job = config.job
    if config.bitwise != "auto" or not placement.engine_nodes(config):
        return config, []
    if job.script:  # whether its trainer is in the mode is the script's own choice
        return config.model_copy(update={"bitwise": False}), []
    flags = flag_values(
        Launch(source="job.engine_args", words=[NO_PREFILL_GRAPHS, *job.engine_args]), "sglang"
    )
    backend = (cluster.trainer.env | job.trainer_env).get(BACKEND_VARIABLE, "auto").strip().lower()
    backend = backend if config.backend == "auto" else config.backend
    uses_te = backend == "te" or (
        backend == "auto" and bool(cluster.gpu) and not checks.before_blackwell(cluster)
    )
    engine = Engine("sglang", job.engine_gpus, flags)
    reason = reason_against_bitwise(config, shapes, plan, earlier, uses_te, engine)
    return config.model_copy(update={"bitwise": not reason}), [notice_of(reason)] if reason else []


def _variables(role: str, written: dict[str, str], implied: dict[str, str]) -> dict[str, str]:
    checks.check_variables(role, written, implied)
    return implied | written


def _check_model(config: RunConfig, cluster: Cluster) -> tuple[ModelShapes, PrecisionPlan]:
    ranks = config.job.trainer_nodes * placement.ranks_per_node(config, cluster)
    if not Path(config.model).expanduser().exists():
        if config.job.config_json:
            config = config.model_copy(update={"model": config.job.config_json})
        elif cluster.ssh and Path(config.model).is_absolute():
            raise InputError(
                f"{config.model} cannot be read from here. Copy its config.json to this machine, and name "
                "that in job.config_json."
            )
    if config.job.script:  # its layout is in its own flags
        shapes = describe_model(config.model)
        plan = plan_model(config.recipe, shapes)
        if config.engine.kind != "builtin":
            require_syncable(plan, shapes)
        return shapes, plan
    try:
        config.parallel.require_ranks(ranks)
    except Refusal as refusal:
        raise Refusal(refusal.cause, "Lower it, or change job.trainer_nodes or job.ranks_per_node") from None
    shapes, plan = check_layout(config, ranks)
    if config.reward and sys.executable == roles.python_of(cluster.trainer, cluster):
        find_reward(config.reward)  # another environment may offer others
    return shapes, plan


def _local_prompts(config: RunConfig) -> list[Prompt] | None:
    """Checks the data that is on this machine, and returns that for training."""

    def is_here(source: str | None) -> bool:
        return source is not None and Path(source).expanduser().exists()

    if is_here(config.evaluation.prompts):
        config.read_held_out_prompts()
    return config.read_prompts() if is_here(config.prompts) else None


def _job_folder(cluster: Cluster, recipe: str, out: str | os.PathLike[str] | None) -> JobFolder:
    remote = cluster.ssh is not None
    if out is not None:
        return JobFolder(absolute("--out", out, remote))
    name = f"{re.sub(r'[^A-Za-z0-9]', '-', recipe)}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    return JobFolder(absolute("The cluster's jobs_folder", cluster.jobs_folder, remote) / name)
