"""What is refused before a job waits in a queue."""

import os
import re
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from megatron_nvfp4.audit.engine_flags import flag_values
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import has_weights
from megatron_nvfp4.launch.cluster import BLACKWELL, GENERATIONS, Cluster
from megatron_nvfp4.launch.job import NODES_VARIABLES
from megatron_nvfp4.launch.placement import engine_nodes
from megatron_nvfp4.models.memory import ServerLayout
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.recipe.python_rules import ENTRY_POINT_GROUP as RULES_GROUP
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.targets.engine import KEY_VARIABLE, NCCL_VARIABLES
from megatron_nvfp4.targets.limits import NO_PREFILL_GRAPHS, Engine, Setup, require_within_limits
from megatron_nvfp4.targets.server_flags import require_trainers_policy
from megatron_nvfp4.targets.transformer_engine import process_environment
from megatron_nvfp4.tasks.rewards import is_only_registered

_SECRET_NAME = re.compile(r"(^|_)((API|ACCESS|ENGINE)_KEY|(?<!PER_)TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SHELL_REFERENCE = re.compile(r"^~(?=/)|\$\{?[A-Za-z_]\w*\}?")
_SECRET_FLAGS = ("--api-key", "--admin-api-key")
_OWN_ENGINE_FLAGS = (
    *("--model-path", "--model", "--port", "--quantization", "--dtype", "--nnodes", "--config"),
    *("--tp", "--tp-size", "--tensor-parallel-size", "--ep", "--ep-size", "--expert-parallel-size"),
    *("--dp", "--dp-size", "--data-parallel-size", "--pp-size", "--pipeline-parallel-size"),
)


def check_roles(config: RunConfig, cluster: Cluster) -> None:
    job, engine = config.job, config.engine
    if cluster.scheduler == "local" and max(job.trainer_nodes, job.engine_nodes) > 1:
        raise InputError(
            f"The run asks for {job.trainer_nodes} trainer and {job.engine_nodes} engine nodes, and a local "
            "cluster is one machine. Use a Slurm cluster, or lower job.trainer_nodes and job.engine_nodes."
        )
    if engine.colocate and job.engine_nodes not in (0, engine_nodes(config) * (not engine.urls)):
        raise InputError(
            f"With engine.colocate the servers run on the trainer's {job.trainer_nodes} node(s), but "
            f"job.engine_nodes is {job.engine_nodes}. Set it to 0."
        )
    if job.script_args and not job.script:
        raise InputError("job.script_args is set, but job.script is not. Name the script.")
    if engine.kind == "builtin" and (job.engine_nodes or engine.urls):
        raise InputError(
            "The run has engine nodes or URLs, but the built-in sampler would run. Set engine.kind=sglang, "
            "or job.engine_nodes=0 and no engine.urls."
        )
    if engine.kind == "vllm" and (job.engine_nodes or not engine.urls):
        raise InputError(
            "A job starts only SGLang servers. Set engine.kind=sglang, or start vLLM yourself and set "
            "engine.urls and job.engine_nodes=0."
        )
    if engine.kind == "sglang" and bool(engine_nodes(config)) == bool(engine.urls):
        raise InputError(
            "engine.kind is sglang: set either job.engine_nodes, to start servers, or engine.urls, for "
            "servers that already run."
        )
    if not engine_nodes(config):
        return
    if engine.transport == "tensors":
        raise InputError("engine.transport=tensors needs a server on the trainer's own GPU. Use broadcast.")
    model = Path(config.model).expanduser()
    weightless = model.exists() and not has_weights(model if model.is_dir() else model.parent)
    if config.model_overrides or (weightless and not job.engine_checkpoint):
        raise InputError(
            f"The engines start on an export of {config.model}, which needs its weights and no "
            "model_overrides. Name a full checkpoint, or set engine.kind=builtin and job.engine_nodes=0."
        )


def before_blackwell(cluster: Cluster) -> bool:
    return cluster.gpu is not None and GENERATIONS[cluster.gpu] < BLACKWELL


def check_hardware(config: RunConfig, cluster: Cluster, plan: PrecisionPlan) -> None:
    if config.backend in ("te", "triton") and cluster.scheduler == "slurm" and not cluster.gpu:
        raise InputError(f"backend is {config.backend}, but the cluster names no GPUs. Set backend=auto.")
    if config.backend == "te":
        if before_blackwell(cluster):
            raise InputError(f"The te back end needs Blackwell, not {cluster.gpu}. Set backend=auto.")
        process_environment(plan)


def serves_through_plugin(config: RunConfig, cluster: Cluster, plan: PrecisionPlan) -> bool:
    """Before Blackwell, SGLang's own back end for packed weights is Marlin, which takes no live update."""
    lacks_kernels = before_blackwell(cluster) and any(precision.quantized for precision in plan.precisions())
    needs = {
        f"SGLang's own kernels for '{plan.recipe.name}' need Blackwell. On {cluster.gpu} it falls back to "
        "Marlin, which ignores quantized activations and cannot take live updates": lacks_kernels,
        "Only the serving plugin quantizes a recipe's kv_cache": bool(plan.cache_formats),
        "Only the serving plugin computes the trainer's very bits": config.bitwise is True,
        "Only the serving plugin takes updates from a trainer on its own GPU": config.engine.colocate,
        "Only the serving plugin digests its weights": config.engine.check == "digest",
    }
    reason = next((reason for reason, holds in needs.items() if holds), None)
    if reason and config.job.engine_plugin is False:
        raise InputError(f"{reason}. Leave job.engine_plugin out, or set it to true.")
    return bool(reason or config.job.engine_plugin)


def check_same_nccl_settings(trainer: dict[str, str], engine: dict[str, str]) -> None:
    for name in NCCL_VARIABLES:
        if trainer[name] != engine[name]:
            raise InputError(
                f"{name} is {trainer[name]} for the trainer and {engine[name]} for the engines, so their "
                "first transfer would hang. Give both the same value, or leave it out."
            )


def check_variables(role: str, written: dict[str, str], implied: dict[str, str]) -> None:
    for name, value in written.items():
        if name == KEY_VARIABLE or _SECRET_NAME.search(name):
            raise InputError(
                f"The {role}'s variable {name} looks like a secret, and would be written into a script. "
                "Export it in the submitting shell, and list it in the cluster's pass_env."
            )
        if name in NODES_VARIABLES.values():
            raise InputError(f"The job sets {name} itself. Remove it from the {role}'s variables.")
        if implied.get(name, value) != value:
            raise InputError(
                f"The {role}'s variables set {name}={value}, but the recipe needs {implied[name]}. Remove "
                "it, or change the recipe."
            )


def unexpanded_values(config: RunConfig, cluster: Cluster) -> list[str]:
    """Warnings, since a `$` may be meant."""
    values = {
        "jobs_folder": cluster.jobs_folder.removeprefix("~"),
        "trainer.python": cluster.trainer.python,
        "engine.python": cluster.engine.python,
        "engine.sglang_python": cluster.engine.sglang_python,
    }
    for role, env in (
        ("trainer", cluster.trainer.env | config.job.trainer_env),
        ("engine", cluster.engine.env | config.job.engine_env),
    ):
        values |= {f"The {role}'s variable {name}": value for name, value in env.items()}
    return [
        f"{name} holds '{found[0]}', which no shell will expand. Write it out."
        for name, value in values.items()
        if (found := _SHELL_REFERENCE.search(value or ""))
    ]


def unset_variables(cluster: Cluster) -> list[str]:
    return [
        f"pass_env names {name}, which is not set in this shell. Export it first."
        for name in cluster.pass_env
        if name not in os.environ
    ]


def check_registrations(config: RunConfig, plan: PrecisionPlan) -> None:
    """The nodes are other processes, which know only what installed packages offer."""
    offered = {point.name.lower() for point in entry_points(group=RULES_GROUP)}
    rules = {rule.python_rule for rule in plan.recipe.rules if rule.python_rule} - offered
    unknown = [("rule", name, RULES_GROUP) for name in sorted(rules)]
    if config.reward and not config.job.script and is_only_registered(config.reward):
        unknown.append(("reward", config.reward, "megatron_nvfp4.rewards"))
    for kind, name, group in unknown:
        raise InputError(
            f"The {kind} '{name}' is registered only in this process, so the job's nodes would not find it. "
            f"Offer it from an installed package, as an entry point in the group '{group}'."
        )


def check_server_layout(server: ServerLayout, shapes: ModelShapes) -> None:
    if server.gpus % server.attention_groups:
        raise InputError(
            f"--attn-dp-size is {server.attention_groups}, which does not divide job.engine_gpus "
            f"({server.gpus}). Change one of them."
        )
    if (heads := shapes.formulas().count("heads")) % server.attention_gpus:
        raise InputError(
            f"{heads} attention heads do not divide among {server.attention_gpus} GPUs of a server. Change "
            "job.engine_gpus, or add --attn-dp-size to job.engine_args."
        )


def check_engine_flags(words: list[str], through_plugin: bool, plan: PrecisionPlan) -> None:
    flags = Launch(source="job.engine_args", words=words)
    if joined := next(filter(None, (re.match(r"(--[\w-]+)\s", word) for word in words)), None):
        raise InputError(f"job.engine_args holds {joined[1]} and its value as one item. Make them two.")
    if flags.has(*_SECRET_FLAGS):
        raise InputError(
            "job.engine_args holds a key, which would be written into a script. Remove it: the job makes "
            f"its own, or takes {KEY_VARIABLE} from the submitting shell."
        )
    if any(word.rpartition("=")[2] == "marlin" for word in words):
        raise InputError(
            "job.engine_args chooses Marlin, which repacks its weights and cannot take live updates. Remove "
            "that flag: on GPUs before Blackwell the job uses the serving plugin."
        )
    if through_plugin:
        # `emit` adds that flag, and asks whether the mode is on where a quantized cache needs it.
        values = flag_values(replace(flags, words=[NO_PREFILL_GRAPHS, *words]), "sglang")
        engine = Engine("sglang", flags=values)
        require_within_limits(Setup(plan=plan, bitwise=bool(plan.cache_formats), engine=engine))
    require_trainers_policy("sglang", "A server", flag_values(flags, "sglang"))
    if own := [flag for flag in _OWN_ENGINE_FLAGS if flags.has(flag)]:
        raise InputError(
            f"job.engine_args holds {own[0]}, which follows from the recipe, job.engine_gpus and the "
            "cluster. Remove it."
        )
