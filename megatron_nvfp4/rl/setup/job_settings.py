"""The `job` section of a run config, whose text must reach another process exactly as it was written."""

import re
import shlex
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from megatron_nvfp4.files.settings import Section


def as_text(value: Any) -> Any:
    if isinstance(value, bool | float):
        raise ValueError("put this value in quotes, so that it arrives as you wrote it")
    if isinstance(value, str) and "\0" in value:
        raise ValueError("no process can be given a NUL character. Remove it")
    return str(value) if isinstance(value, int) else value


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name has only letters, digits and _, and starts with no digit")
    return name


def _words(words: Any) -> Any:
    if isinstance(words, str) and "\u00a0" in words:
        raise ValueError("a no-break space (U+00A0) separates no words. Use plain spaces, or write a list")
    return shlex.split(words) if isinstance(words, str) else words


Text = Annotated[str, BeforeValidator(as_text)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Variables = dict[VariableName, Text]
Words = Annotated[list[Text], BeforeValidator(_words)]


class JobSettings(Section):
    """What `launch` starts. `train` does not read this."""

    trainer_nodes: PositiveInt = 1
    ranks_per_node: PositiveInt | None = None
    """Left out: one for each GPU, or as few as `parallel` needs where the cluster names no GPUs."""
    trainer_env: Variables = Field(default={})
    script: str | None = None
    """A Megatron script to start through `run`, in place of `train`."""
    script_args: Words = Field(default=[])
    engine_nodes: NonNegativeInt = 0
    engine_gpus: PositiveInt = 1
    """Of one server. A node starts as many servers as fit."""
    nodes_per_server: PositiveInt | None = None
    """Left out: as few as have `engine_gpus` GPUs."""
    engine_plugin: bool | None = None
    """Whether the servers run the serving plugin. Left out: where their own kernels cannot serve the run."""
    engine_env: Variables = Field(default={})
    engine_args: Words = Field(default=[])
    engine_checkpoint: str | None = None
    """What the servers start on; exported if missing. Left out: one in the job's folder."""
    config_json: str | None = None
    """A copy of the model's config.json, for a submit host that cannot read the model."""
    doctor: bool = True
