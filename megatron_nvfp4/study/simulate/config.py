"""The settings of a simulation: a GPU's file, then the config, then the command line."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, model_validator

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.bundled import shipped_configs
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.settings import (
    AnyCase,
    FirstVersion,
    Section,
    anchor_paths,
    command_line_changes,
    locate_file,
    read_chain,
)
from megatron_nvfp4.rl.setup.config import MAX_STALENESS
from megatron_nvfp4.study.simulate.assumptions import Assumptions, with_sources
from megatron_nvfp4.study.simulate.schedule import Schedule

DEFAULT_CONFIG = "qwen3-30b-a3b"

type Metric = Literal["kl", "gap"]

_Listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Distinct = AfterValidator(lambda values: list(dict.fromkeys(values)))
_Choices = Field(min_length=1, max_length=64)
_Count = Annotated[int, Field(ge=1, le=2**24)]


class Rollout(Section):
    prompts_per_step: _Count = 32
    samples_per_prompt: _Count = 8
    prompt_tokens: _Count = 200
    response_tokens: Annotated[float, Field(ge=1)] = 4096
    spread: Annotated[float, Field(ge=0, le=3)] = 0.6
    max_new_tokens: _Count = 8192

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    @model_validator(mode="after")
    def _mean_is_within_the_limit(self) -> "Rollout":
        if self.response_tokens > self.max_new_tokens:
            raise ValueError(
                f"responses cannot average {self.response_tokens:g} tokens when max_new_tokens is "
                f"{self.max_new_tokens}. Lower response_tokens, or raise the limit."
            )
        return self


class Asynchronous(Section):
    """As in a run config, but a list means: try each."""

    max_staleness: Annotated[list[Annotated[int, Field(ge=0, le=MAX_STALENESS)]], _Choices, _Listed] = Field(
        default=[0, 1]
    )
    sync_interval: Annotated[list[Annotated[int, Field(ge=1, le=MAX_STALENESS + 1)]], _Choices, _Listed] = (
        Field(default=[1])
    )
    separate_mismatch: bool = True

    @property
    def schedules(self) -> list[Schedule]:
        return [
            Schedule(bound, interval)
            for bound in sorted(set(self.max_staleness))
            for interval in sorted(set(self.sync_interval))
            if bound >= interval - 1
        ]

    @model_validator(mode="after")
    def _some_schedule_is_possible(self) -> "Asynchronous":
        if not self.schedules:
            interval = min(self.sync_interval)
            raise ValueError(
                f"a sync_interval of {interval} needs a max_staleness of at least {interval - 1}. "
                "Raise the bound, or sync more often."
            )
        return self


class Mismatch(Section):
    metric: Annotated[Literal["kl", "gap"], AnyCase] = "kl"
    threshold: NonNegativeFloat | None = None


class Simulation(Section):
    version: FirstVersion = 1
    model: str
    recipe: Annotated[list[str], _Choices, _Listed, _Distinct]
    gpu: str
    nodes: Annotated[int, Field(ge=1, le=4096)]
    trainer_nodes: Annotated[list[_Count], Field(max_length=64), _Listed, _Distinct] | None = None
    """Left out: every split. An empty list: none, which leaves the colocated layout."""
    colocated: bool = True
    engine_gpus: _Count | None = None
    recompute: bool = True
    delta: bool = False
    """Whether the engines run the serving plugin, and so are sent only what changed."""
    extra_forward_passes: Annotated[int, Field(ge=0, le=16)] = 0
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    steps: Annotated[int, Field(ge=1, le=4096)] = 24
    rollout: Rollout = Rollout()
    asynchronous: Asynchronous = Asynchronous()
    mismatch: Mismatch = Mismatch()
    assumptions: Assumptions

    @property
    def splits(self) -> list[int]:
        """The trainer's nodes in each split."""
        return list(range(1, self.nodes)) if self.trainer_nodes is None else self.trainer_nodes


class _GpuFile(Section):
    version: FirstVersion = 1
    assumptions: Assumptions


def load_simulation(config: str | None, overrides: Sequence[str] = (), **options: Any) -> Simulation:
    """`config` is a shipped name or a path; `overrides` are `key=value`; `options` win over both."""
    start = _locate_simulation(DEFAULT_CONFIG if config is None else config, Path())
    files = [
        anchor_paths(file, ["recipe", "gpu"], ["model"]) for file in read_chain(start, _locate_simulation)
    ]
    layers = [with_sources(layer) for layer in (*files, *command_line_changes(overrides, **options))]
    written = reduce(Document.merged, layers)
    if not isinstance(written.data.get("gpu"), str):
        raise InputError(
            f"No GPU is named. Pass --gpu with a file or one of {', '.join(shipped_configs('gpus'))}."
        )
    try:
        gpu_file = _locate_gpu(written.data["gpu"], Path())
    except InputError as error:
        raise written.error(("gpu",), str(error)) from None
    gpu = reduce(Document.merged, map(with_sources, read_chain(gpu_file, _locate_gpu))).without("extends")
    validate(gpu, _GpuFile)
    document = reduce(Document.merged, layers, gpu).without("extends")
    simulation = validate(document, Simulation)
    if max(simulation.splits, default=0) >= simulation.nodes:
        problem = f"this leaves none of the {simulation.nodes} nodes to sample. Lower it, or raise nodes."
        raise document.error(("trainer_nodes",), problem)
    if not (simulation.splits or simulation.colocated):
        raise document.error(("colocated",), "there is no split to try either. Allow one of the two.")
    if simulation.delta:
        for name in ("delta_bf16_share", "delta_packed_share"):
            if getattr(simulation.assumptions, name) is None:
                raise document.error(("delta",), f"it needs assumptions.{name}. Add that to the GPU's file.")
    return simulation


def _locate_simulation(written: str, folder: Path) -> Path:
    return locate_file(written, folder, shipped_configs("simulations"), "no shipped simulation")


def _locate_gpu(written: str, folder: Path) -> Path:
    return locate_file(written, folder, shipped_configs("gpus"), "no shipped GPU")
