"""A cluster config: where jobs run, and how each role's software is reached there."""

import os
import re
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megatron_nvfp4.errors import suggest
from megatron_nvfp4.files.bundled import shipped_configs
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.settings import AnyCase, FirstVersion, Section, locate_file, read_chain
from megatron_nvfp4.files.yaml import parse_override
from megatron_nvfp4.rl.setup.job_settings import Text, VariableName, Variables, as_text

OVERRIDE_PREFIX = "cluster."

# Each GPU's major compute capability.
GENERATIONS = {"a100": 8, "h100": 9, "h200": 9, "gh200": 9, "b200": 10, "gb200": 10, "b300": 10, "gb300": 10}
BLACKWELL = 10
# Of the smallest kind that is common in clusters.
_MEMORY_GIB = {
    "a100": 80,
    "h100": 80,
    "h200": 140,
    "gh200": 95,
    "b200": 179,
    "gb200": 185,
    "b300": 268,
    "gb300": 277,
}
_HOST_GIB_FOR_A_GPU = 128
GPU_REQUEST = "gpus-per-node"

# `launch` decides these, and the roles' placement and the requeueing depend on them.
_OWN_OPTIONS = (
    *("array", "error", "hetjob", "no-requeue", "nodes", "ntasks", "ntasks-per-node"),
    *("output", "signal", "wait", "wrap"),
)
_OPTIONS_WITH_KEYS = ("account", "partition", "time")


def minutes_of(time: str) -> float:
    """Slurm's spellings: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time)):
        raise ValueError(f"'{time}' is no time limit. Write it like 04:00:00 or 2-00:00:00")
    parts = [int(part) for part in match[2].split(":")]
    units = (60, 1, 1 / 60) if match[1] or len(parts) == 3 else (1, 1 / 60)
    return 1440 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _one_line(text: str) -> str:
    if not (text and text.isprintable()):
        raise ValueError("give one line of text")
    return text


def _gpu(name: str) -> str:
    if name.strip().lower() not in GENERATIONS:
        raise ValueError(f"'{name}' is an unknown GPU. {suggest(name, GENERATIONS)}")
    return name.strip().lower()


def _sbatch_option(name: str) -> str:
    name = name.removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        raise ValueError("give an option's long name, such as qos or mail-user")
    if name in _OPTIONS_WITH_KEYS:
        raise ValueError(f"write this outside 'sbatch', as the key '{name}'")
    if name in _OWN_OPTIONS:
        raise ValueError("launch sets or depends on this option. Remove it")
    return name


def _sbatch_value(value: Any) -> bool | str:
    if isinstance(value, list | dict):
        raise ValueError("write the value as sbatch takes it, such as END,FAIL")
    return value if isinstance(value, bool) else _one_line(as_text(value))


def _without_false(options: Any) -> Any:
    if not isinstance(options, dict):
        return options
    kept = {name: value for name, value in options.items() if value is not False and value is not None}
    # This one is not inherited but made by `launch`, which must learn that it is unwanted.
    dropped = {str(name).removeprefix("--").replace("_", "-") for name in options.keys() - kept.keys()}
    return kept | dict.fromkeys(dropped & {GPU_REQUEST}, False)


def _mount(mount: str) -> str:
    if "," in mount or not mount.startswith("/"):
        raise ValueError("write one mount an item, like /data or /data:/mnt/data")
    return mount if ":" in mount else f"{mount}:{mount}"


_Line = Annotated[Text, AfterValidator(_one_line)]
_SbatchOption = Annotated[str, AfterValidator(_sbatch_option)]
_SbatchValue = Annotated[bool | str, PlainValidator(_sbatch_value)]
_Port = Annotated[int, Field(ge=1, le=65000)]


class Ssh(Section):
    host: _Line
    user: _Line
    port: _Port | None = None
    identity: _Line | None = None


class Software(Section):
    python: _Line | None = None
    """Has this package. Left out: the submitting one, or python3 in a container or over SSH."""
    container: _Line | None = None
    mounts: list[Annotated[_Line, AfterValidator(_mount)]] = Field(default=[])
    setup: str = ""
    """Bash, such as `module load`. The one setting that is executed."""
    env: Variables = Field(default={})


class TrainerSoftware(Software):
    port: _Port = 29500


class EngineSoftware(Software):
    port: _Port = 30000
    """The first server's. The others count up from it."""
    sglang_python: _Line | None = None
    sglang_module: _Line = "sglang.launch_server"


class Cluster(Section):
    version: FirstVersion = 1
    scheduler: Annotated[Literal["slurm", "local"], AnyCase] = "slurm"
    gpu: Annotated[str, AfterValidator(_gpu)] | None = None
    gpus_per_node: NonNegativeInt = 0
    gpu_memory_gib: PositiveFloat | None = None
    host_memory_gib: PositiveFloat | None = None
    """Of one node."""
    jobs_folder: _Line = "runs"
    account: _Line | None = None
    partition: _Line | None = None
    time: _Line = "04:00:00"
    stop_seconds: Annotated[PositiveInt, Field(le=65535)] = 900
    """How long before the time limit the trainer is told to finish its step and save."""
    max_requeues: NonNegativeInt = 20
    sbatch: Annotated[dict[_SbatchOption, _SbatchValue], BeforeValidator(_without_false)] = Field(default={})
    ssh: Ssh | None = None
    pass_env: list[VariableName] = Field(default=[])
    """Variables that the job takes from the submitting shell, such as HF_TOKEN."""
    trainer: TrainerSoftware = TrainerSoftware()
    engine: EngineSoftware = EngineSoftware()

    @property
    def memory_gib(self) -> float:
        return self.gpu_memory_gib or _MEMORY_GIB[str(self.gpu)]

    @property
    def node_memory_gib(self) -> float:
        return self.host_memory_gib or _HOST_GIB_FOR_A_GPU * self.gpus_per_node

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.gpu) != bool(self.gpus_per_node):
            raise ValueError("gpu and gpus_per_node go together. Give both, or neither for CPU nodes.")
        if self.scheduler == "local" and (self.ssh or self.trainer.container or self.engine.container):
            raise ValueError("ssh and containers need 'scheduler: slurm'. Remove them.")
        # Slurm may send its warning a minute early, which would be before the script listens for it.
        if self.scheduler == "slurm" and self.stop_seconds + 60 > 60 * minutes_of(self.time):
            raise ValueError(
                f"stop_seconds is {self.stop_seconds}, which leaves no time to train within {self.time}. "
                "Lower it, or raise time."
            )
        return self


def load_cluster(cluster: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Cluster:
    """`cluster` is a shipped name or a path. Of the overrides, those that start with `cluster.` apply."""
    changes = [
        parse_override(assignment.removeprefix(OVERRIDE_PREFIX))
        for assignment in overrides
        if assignment.startswith(OVERRIDE_PREFIX)
    ]
    document = reduce(Document.merged, [*read_chain(_locate(cluster, Path()), _locate), *changes])
    return validate(document.without("extends"), Cluster)


def _locate(cluster: str | os.PathLike[str], folder: Path) -> Path:
    return locate_file(cluster, folder, shipped_configs("clusters"), "no shipped cluster")
