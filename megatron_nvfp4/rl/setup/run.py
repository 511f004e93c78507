"""A run whose input has been checked: all that the loop needs to start."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_nvfp4.models.architecture import Architecture
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.rl.setup.fingerprints import Fingerprints
from megatron_nvfp4.rl.setup.policy_spec import PolicySpec, StartingWeights
from megatron_nvfp4.rl.setup.resuming import SavedRun
from megatron_nvfp4.rl.setup.saved_settings import Key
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
    fingerprints: Fingerprints
    saved: SavedRun | None
    saved_fingerprints: Fingerprints
    command_line: frozenset[Key] = frozenset()
    why_not_bitwise: str | None = None
    """Set if `bitwise: auto` left the mode off."""
    # Without a saved run, the weights come from the first of these that is set, or else are random.
    kept_weights: list[Any] | None = None
    """This rank's parameters, from an earlier model of the same layout."""
    megatron_checkpoint: Path | None
    hf_weights: "HuggingFaceSource | None"

    @property
    def own_checkpoint(self) -> Path | None:
        return self.saved.checkpoint if self.saved else None

    @property
    def bitwise(self) -> bool:
        return self.config.bitwise is not False

    @property
    def policy(self) -> PolicySpec:
        config = self.config
        return PolicySpec(
            plan=self.plan,
            shapes=self.shapes,
            hf_config=self.hf_config,
            architecture=self.architecture,
            parallel=config.parallel,
            backend=config.backend,
            allow_split_scales=config.allow_split_scales,
            bitwise=self.bitwise,
            recompute=config.recompute,
            replay_routing=config.rollout.replay_routing,
        )

    @property
    def starting_weights(self) -> StartingWeights:
        return StartingWeights(
            kept=self.kept_weights,
            megatron_checkpoint=self.megatron_checkpoint,
            hugging_face=self.hf_weights,
            seed=self.config.seed,
            warm_up=self.task if isinstance(self.task, SortingTask) and self.warms_up else None,
        )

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
