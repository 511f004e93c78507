"""Reads the folder that `train` wrote."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.text import MAX_JSON_BYTES, read_text
from megatron_nvfp4.recipe import Recipe, load_recipe
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import RunConfig, load_run_config
from megatron_nvfp4.study.simulate.costs import Timings
from megatron_nvfp4.study.simulate.schedule import Batch, rescored_at

Measure = Annotated[float, Field(ge=0, le=1e100)]


class Step(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    response_tokens: Annotated[int, Field(ge=1, le=2**53)]
    sync_seconds: Measure
    sample_seconds: Annotated[Measure, Field(ge=1e-9)]
    train_seconds: Annotated[Measure, Field(ge=1e-9)]
    staleness: Annotated[int, Field(ge=0, le=2**24)] = 0
    logprob_gap: Measure | None = None
    kl: Measure | None = None
    quantization_gap: Measure | None = None
    quantization_kl: Measure | None = None


@dataclass(frozen=True)
class MeasuredRun:
    path: Path
    config: RunConfig
    recipe: Recipe
    steps: list[Step]

    def timings(self, backward_cost: float, separate_mismatch: bool) -> Timings:
        """Without the first step and its sync, which compile kernels."""
        config = self.config
        syncs = [step.sync_seconds for step in self.steps[1:] if step.sync_seconds]
        if not syncs:
            raise InputError(
                f"{self.path} has no sync after its first step, which is not timed. Run it longer."
            )
        rescorings = Counter(
            rescored_at(number, step.staleness, config.asynchronous.sync_interval)
            for number, step in enumerate(self.steps)
            if step.staleness and step.quantization_kl is not None
        )
        passes = 1 + backward_cost + config.recompute + self.extra_forward_passes
        batches = []
        for number, step in enumerate(self.steps[1:], 1):
            forward = step.train_seconds / (passes + rescorings[number])
            batches.append(
                Batch(
                    step.response_tokens, step.sample_seconds, forward * passes, forward * separate_mismatch
                )
            )
        return Timings(batches, fmean(syncs))

    @property
    def extra_forward_passes(self) -> float:
        """The KL penalty's reference, and the logprobs from before each update but the first."""
        return bool(self.config.objective.kl_coefficient) + 1 - 1 / self.config.optimizer.updates_per_step


def read_run(path: Path) -> MeasuredRun:
    folder = RunFolder(path)
    if not (folder.settings.is_file() and folder.metrics.is_file()):
        raise InputError(f"{path} lacks run.yaml or metrics.jsonl. Give a folder that `train` wrote.")
    config = load_run_config(folder.settings)
    steps = []
    for number, line in enumerate(read_text(folder.metrics, MAX_JSON_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        place = f"{folder.metrics}:{number}"
        try:
            content = json.loads(line)
        except (ValueError, RecursionError):
            raise InputError(f"{place}: not valid JSON. Correct or delete that line.") from None
        steps.append(validate(Document(content, {(): place}), Step))
    if not steps:
        raise InputError(f"{folder.metrics} holds no step. Let the run take some first.")
    return MeasuredRun(path, config, load_recipe(config.recipe), steps)
