"""How a model is split over ranks."""

import math

from pydantic import BaseModel, ConfigDict, PositiveInt

from megatron_nvfp4.errors import Refusal


class Parallelism(BaseModel):
    """Ranks left over after these splits become data-parallel replicas."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tensor: PositiveInt = 1
    context: PositiveInt = 1
    expert: PositiveInt = 1
    expert_tensor: PositiveInt = 1
    pipeline: PositiveInt = 1
    virtual_stages: PositiveInt | None = None
    first_stage_layers: PositiveInt | None = None
    last_stage_layers: PositiveInt | None = None

    @property
    def fewest_microbatches(self) -> int:
        # With one a stage, Megatron's interleaved schedule deadlocks on sequences of varying length.
        return 2 * self.pipeline if self.virtual_stages else 1

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.context * self.pipeline

    @property
    def fewest_ranks(self) -> int:
        return math.lcm(self.ranks_per_replica, self.pipeline * self.expert * self.expert_tensor)

    def require_ranks(self, ranks: int) -> None:
        splits = {
            f"tensor x {'context x ' * (self.context > 1)}pipeline": self.ranks_per_replica,
            "expert x expert_tensor x pipeline": self.expert * self.expert_tensor * self.pipeline,
        }
        for name, size in splits.items():
            if ranks % size:
                raise Refusal(
                    f"parallel: {name} is {size}, which does not divide the {ranks} rank(s) of this job",
                    f"Lower it, or start a multiple of {size} ranks with torchrun",
                )
