"""What it takes to build a run's policy, in the trainer or in the sampler, and to fill its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_nvfp4.models.architecture import Architecture
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.tasks.sorting import SortingTask

if TYPE_CHECKING:
    from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource


@dataclass(frozen=True, kw_only=True)
class PolicySpec:
    plan: PrecisionPlan
    shapes: ModelShapes
    hf_config: Any
    architecture: Architecture
    parallel: Parallelism
    backend: str
    allow_split_scales: bool
    bitwise: bool
    recompute: bool
    replay_routing: bool


@dataclass(frozen=True, kw_only=True)
class StartingWeights:
    """The first of the three sources that is set, or else random weights from the seed."""

    kept: list[Any] | None
    megatron_checkpoint: Path | None
    hugging_face: "HuggingFaceSource | None"
    seed: int
    warm_up: SortingTask | None
    """The task that they are then taught in BF16."""
