"""A run whose input has been checked: all that the loop needs to start."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_nvfp4.models.architecture import Architecture
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.rewards import Reward
from megatron_nvfp4.tasks.sorting import SortingTask

if TYPE_CHECKING:
    from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource


@dataclass(frozen=True, kw_only=True)
class Run:
    config: RunConfig
    plan: PrecisionPlan
    shapes: ModelShapes
    hf_config: Any
    architecture: Architecture
    task: PromptsTask | SortingTask
    held_out: PromptsTask | None
    reward: Reward
    folder: RunFolder
    resume: bool
    why_not_bitwise: str | None = None
    """Set if `bitwise: auto` left the mode off."""
    # Where the weights come from: the first of these that is set, or else at random.
    own_checkpoint: Path | None
    kept_weights: list[Any] | None = None
    """This rank's parameters, from an earlier model of the same layout."""
    megatron_checkpoint: Path | None
    hf_weights: "HuggingFaceSource | None"

    @property
    def bitwise(self) -> bool:
        return self.config.bitwise is not False

    @property
    def remedy_for_no_signal(self) -> str:
        if isinstance(self.task, SortingTask):
            return "Raise sorting.warmup_steps."
        return "Check the labels and rollout.max_new_tokens."

    @property
    def warms_up(self) -> bool:
        """A loaded policy is past its warm-up, which would teach it the mistakes again."""
        config = self.config
        return isinstance(self.task, SortingTask) and config.sorting.warmup_steps > 0 and config.load is None
