"""The settings of a run. Every default lives here; a run config is a difference from them. No torch."""

import os
import re
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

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
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.rl.setup.job_settings import JobSettings
from megatron_nvfp4.sampler.types import SamplingParams
from megatron_nvfp4.tasks.prompts import Data, Name, Prompt, read_prompts
from megatron_nvfp4.tasks.reward_pool import Scoring
from megatron_nvfp4.tasks.sorting import Sorting

MAX_STALENESS = 1024

_PATH_KEYS = (
    "model",
    "load",
    "prompts",
    "evaluation.prompts",
    "job.script",
    "job.engine_checkpoint",
    "job.config_json",
)

_Fraction = Annotated[float, Field(ge=0, lt=1)]
_Layers = Annotated[str, BeforeValidator(lambda value: str(LayerSelection.parse(value)))]


class Rollout(Section):
    prompts_per_step: PositiveInt = 8
    samples_per_prompt: Annotated[int, Field(ge=2)] = 8
    max_prompt_tokens: PositiveInt = 2048
    max_new_tokens: PositiveInt = 128
    temperature: PositiveFloat = 1.0
    batch_size: PositiveInt = 256
    chat_template: bool = True
    template_options: dict[str, JsonValue] = Field(default={})
    replay_routing: bool = False
    dynamic_sampling: bool = False
    max_sampling_rounds: PositiveInt = 10

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    def sampling(self, stop_tokens: frozenset[int]) -> SamplingParams:
        return SamplingParams(
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            batch_size=self.batch_size,
            stop_tokens=stop_tokens,
            return_routes=self.replay_routing,
        )


class Asynchronous(Section):
    """Staleness is the number of RL steps that the trainer took between a batch's weights and its update."""

    max_staleness: Annotated[int, Field(ge=0, le=MAX_STALENESS)] = 0
    sync_interval: PositiveInt = 1
    separate_mismatch: bool = True

    @model_validator(mode="after")
    def _interval_fits_the_bound(self) -> "Asynchronous":
        if self.sync_interval > self.max_staleness + 1:
            raise ValueError(
                f"a sync every {self.sync_interval} steps needs max_staleness={self.sync_interval - 1} or "
                f"more. With {self.sync_interval}, all sampling overlaps training."
            )
        return self

    @property
    def keeps_sampled_policy(self) -> bool:
        return self.separate_mismatch and self.max_staleness > 0


class Objective(Section):
    clip_low: _Fraction = 0.2
    clip_high: NonNegativeFloat = 0.28
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    importance_floor: _Fraction = 0.0
    importance_mode: Annotated[Literal["cap", "mask"], AnyCase] = "cap"
    importance_level: Annotated[Literal["token", "sequence", "geometric"], AnyCase] = "token"
    overlong_buffer: NonNegativeInt = 0
    overlong_penalty: NonNegativeFloat = 1.0
    mask_truncated: bool = False
    kl_coefficient: NonNegativeFloat = 0.0


class Evaluation(Section):
    """Columns that are left out are those of `data`."""

    prompts: str | None = None
    every: PositiveInt = 10
    samples_per_prompt: PositiveInt = 1
    max_prompts: PositiveInt | None = None
    temperature: PositiveFloat | None = None
    prompt_column: Name | None = None
    label_column: Name | None = None
    subset: Name | None = None
    split: Name | None = None


class Optimizer(Section):
    name: Annotated[Literal["adam", "sgd"], AnyCase] = "adam"
    lr: NonNegativeFloat = 1e-6
    warmup_steps: NonNegativeInt = 0
    beta1: _Fraction = 0.9
    beta2: _Fraction = 0.98
    weight_decay: NonNegativeFloat = 0.0
    clip_grad: PositiveFloat = 1.0
    updates_per_step: PositiveInt = 1
    micro_batch_size: PositiveInt = 4
    micro_batch_tokens: PositiveInt | None = None
    """Packs samples up to this many tokens, in place of `micro_batch_size`."""
    trainable_layers: _Layers | None = None
    distributed: bool = False
    offload: bool = False
    """Keeps the state in host memory. Megatron does that with its distributed optimizer."""
    overlap_communication: bool = False
    max_skipped_steps: PositiveInt = 10
    max_idle_steps: NonNegativeInt = 20

    @property
    def is_distributed(self) -> bool:
        return self.distributed or self.offload

    @model_validator(mode="after")
    def _distributed_is_adam(self) -> "Optimizer":
        if self.is_distributed and self.name != "adam":
            setting = "offload" if self.offload else "distributed"
            raise ValueError(
                f"Megatron's distributed optimizer is Adam only. Remove '{setting}', or use adam."
            )
        return self


class Checkpoints(Section):
    save: bool = True
    every: PositiveInt = 100
    keep: PositiveInt = 2


class Tracking(Section):
    tensorboard: bool = True
    transcripts: NonNegativeInt = 4
    wandb_project: Annotated[str, Field(min_length=1)] | None = None


def _engine_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s@/]+(/[^\s@]*)?", url):
        raise ValueError("write it like http://127.0.0.1:30000, with no user or password")
    return url.rstrip("/")


class EngineSettings(Section):
    """Who samples. The servers' key comes from MEGATRON_NVFP4_ENGINE_KEY."""

    kind: Annotated[Literal["builtin", "sglang", "vllm"], AnyCase] = "builtin"
    urls: list[Annotated[str, AfterValidator(_engine_url)]] = Field(default=[])
    colocate: bool = False
    """The servers share the trainer's GPUs, and the two take turns."""
    transport: Annotated[Literal["auto", "broadcast", "tensors", "disk"], AnyCase] = "auto"
    folder: str | None = None
    """For `disk`: one that the servers see too. Left out: engine_weights/ in the run's folder."""
    check: Annotated[Literal["auto", "digest", "checksum", "probe"], AnyCase] = "auto"
    probe_tolerance: PositiveFloat | None = None
    """Left out: it follows from the gap of the first weights."""
    max_gap_growth: Annotated[float, Field(gt=1)] | None = 4.0
    """A step's quantization_gap may be this many times that of the run's first steps."""
    start_timeout_seconds: PositiveFloat = 1800
    timeout_seconds: PositiveFloat = 600
    sampling_timeout_seconds: PositiveFloat = 3600
    bucket_mib: PositiveInt = 256
    staging_mib: PositiveInt = 1536
    delta: bool = True
    """Servers with the serving plugin are sent only what changed."""
    base: Annotated[Literal["device", "host"], AnyCase] = "device"
    """Where the trainer keeps the packed copy that `delta` compares with."""


def _switch(value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
    try:
        return parse(value)
    except ValidationError:
        raise ValueError(f"{value!r} is not allowed. Choose from: true, false, auto.") from None


class RunConfig(Section):
    version: FirstVersion = 1
    recipe: str
    model: str
    model_overrides: dict[str, Any] = Field(default={})
    trust_remote_code: bool = False
    byte_tokens: bool = False
    load: str | None = None
    prompts: str | None = None
    reward: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    steps: PositiveInt = 20
    backend: Annotated[Literal["auto", "te", "triton", "reference"], AnyCase] = "auto"
    allow_split_scales: bool = False
    bitwise: Annotated[bool | Literal["auto"], WrapValidator(_switch), AnyCase] = "auto"
    """A run replaces `auto` by false where the mode does not apply."""
    recompute: bool = False
    data: Data = Data()
    scoring: Scoring = Scoring()
    evaluation: Evaluation = Evaluation()
    rollout: Rollout = Rollout()
    asynchronous: Asynchronous = Asynchronous()
    engine: EngineSettings = EngineSettings()
    objective: Objective = Objective()
    optimizer: Optimizer = Optimizer()
    parallel: Parallelism = Parallelism()
    sorting: Sorting = Sorting()
    checkpoints: Checkpoints = Checkpoints()
    tracking: Tracking = Tracking()
    job: JobSettings = JobSettings()

    @property
    def ran_bitwise(self) -> bool:
        """Of a run's stored settings. Those of the first release lack the key."""
        return "bitwise" in self.model_fields_set and self.bitwise is not False

    @model_validator(mode="after")
    def _can_take_turns(self) -> "RunConfig":
        if self.engine.colocate and self.engine.kind == "builtin":
            raise ValueError(
                "engine.colocate is for servers, and the built-in sampler shares the GPUs anyway. Remove "
                "it, or set engine.kind=sglang."
            )
        if self.engine.colocate and self.asynchronous.max_staleness:
            raise ValueError(
                "with engine.colocate the two sides take turns, so sampling cannot run ahead. Set "
                "asynchronous.max_staleness=0."
            )
        return self

    @property
    def reward_name(self) -> str:
        return self.reward or ("math" if self.prompts else "exact")

    def read_prompts(self) -> list[Prompt] | None:
        return read_prompts(self.prompts, self.data) if self.prompts else None

    def read_held_out_prompts(self) -> list[Prompt] | None:
        held_out = self.evaluation
        if not held_out.prompts:
            return None
        changes = held_out.model_dump(include={"prompt_column", "label_column", "subset"}, exclude_none=True)
        subset = self.data.subset if held_out.prompts == self.prompts else None
        data = self.data.model_copy(update={"subset": subset, "split": held_out.split} | changes)
        return read_prompts(held_out.prompts, data, ("test", "validation"))[: held_out.max_prompts]


def load_run_config(
    config: str | os.PathLike[str] | None = None, overrides: Sequence[str] = (), **options: str | None
) -> RunConfig:
    """`config` is a shipped name or a path; `overrides` are `key=value`; `options` win over both.

    With no config, the run is `tiny`, unless it has both a model and prompts of its own.
    """
    changes = command_line_changes(overrides, **options)
    if config is None and not {"model", "prompts"} <= {key for change in changes for key in change.data}:
        config = "tiny"
    return merge_layers(config_files(config), changes)


def config_files(config: str | os.PathLike[str] | None) -> list[Document]:
    """The run config and all that it extends, the base first."""
    chain = [] if config is None else read_chain(_locate(config, Path()), _locate)
    return [anchor_paths(file, ["recipe"], _PATH_KEYS) for file in chain]


def merge_layers(files: list[Document], changes: list[Document]) -> RunConfig:
    document = Document({}, {})
    for layer in (*([file] for file in files), changes):
        if any(part.data.get("model") not in (None, document.data.get("model")) for part in layer):
            document = _without_config_json(document)
        document = reduce(Document.merged, layer, document)
    for key in ("recipe", "model"):
        if key not in document.data:
            raise InputError(f"No {key} is named. Pass --{key}, or add '{key}:' to the run config.")
    return validate(document.without("extends"), RunConfig)


def _without_config_json(document: Document) -> Document:
    """It describes the model that is being replaced, and `launch` would check that one."""
    job = document.data.get("job")
    if "model" not in document.data or not isinstance(job, dict):
        return document
    kept = {key: value for key, value in job.items() if key != "config_json"}
    return Document(document.data | {"job": kept}, document.places)


def _locate(config: str | os.PathLike[str], folder: Path) -> Path:
    return locate_file(config, folder, shipped_configs("runs"), "no shipped run config")
