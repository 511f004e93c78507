"""Expected mismatch between trainer and sampler, from measurements alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.text import read_json_object
from megatron_nvfp4.recipe import Recipe
from megatron_nvfp4.study.simulate.config import Metric
from megatron_nvfp4.study.simulate.measured_run import Measure, MeasuredRun, read_run

# Independent errors add in KL, and in the square of the gap.
_POWERS = {"kl": 1, "gap": 2}


class Expected(NamedTuple):
    value: float | None
    basis: Literal["measured", "extrapolated", "lower_bound", "unknown"]


@dataclass
class Evidence:
    """One recipe's measurements of one metric."""

    metric: Metric
    files: list[str] = field(default_factory=list)
    bitwise_files: list[str] = field(default_factory=list)
    quantization: list[float] = field(default_factory=list)
    totals: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By staleness, above 0."""

    def expected(self, staleness: Mapping[int, float], drift_exponent: float) -> Expected:
        if not self.quantization:
            return Expected(None, "unknown")
        if any(staleness) and not self.totals:
            return Expected(fmean(self.quantization), "lower_bound")
        value = sum(share * self._at(age, drift_exponent) for age, share in staleness.items())
        return Expected(value, "measured" if set(staleness) <= {0, *self.totals} else "extrapolated")

    def _at(self, staleness: int, drift_exponent: float) -> float:
        fresh, power = fmean(self.quantization), _POWERS[self.metric]
        if not staleness:
            return fresh
        if staleness in self.totals:
            return fmean(self.totals[staleness])
        nearest = min(self.totals, key=lambda age: (abs(age - staleness), -age))
        drift = max(fmean(self.totals[nearest]) ** power - fresh**power, 0)
        return (fresh**power + drift * (staleness / nearest) ** drift_exponent) ** (1 / power)

    def add_run(self, run: MeasuredRun) -> None:
        self.files.append(str(run.path))
        if run.config.ran_bitwise:
            self.bitwise_files.append(str(run.path))
        for step in run.steps:
            total = step.kl if self.metric == "kl" else step.logprob_gap
            fresh = getattr(step, f"quantization_{self.metric}") if step.staleness else total
            if fresh is not None:
                self.quantization.append(fresh)
            if step.staleness and total is not None:
                self.totals[step.staleness].append(total)


class _Probed(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    mismatch_kl: Measure
    mismatch_gap: Measure


class _ProbeFile(BaseModel):
    version: Literal[1]
    random_weights: bool = False
    recipes: dict[str, _Probed]


def gather_evidence(paths: Sequence[Path], recipes: Sequence[Recipe], metric: Metric) -> dict[str, Evidence]:
    """By recipe name. A run counts for a recipe with the same rules, and a probe for one of the same name."""
    evidence = {recipe.name: Evidence(metric) for recipe in recipes}
    for path in paths:
        if path.is_dir() or path.name == "metrics.jsonl":
            run = read_run(path if path.is_dir() else path.parent)
            held = [run.recipe.name]
            matches = [recipe.name for recipe in recipes if recipe.rules == run.recipe.rules]
            for name in matches:
                evidence[name].add_run(run)
        else:
            report = validate(Document(read_json_object(path), {(): str(path)}), _ProbeFile)
            if report.random_weights:
                raise InputError(f"{path} is a probe of random weights. Probe the trained model.")
            probed = report.recipes
            held, matches = list(probed), [name for name in evidence if name in probed]
            for name in matches:
                evidence[name].files.append(str(path))
                evidence[name].quantization.append(getattr(probed[name], f"mismatch_{metric}"))
        if not matches:
            raise InputError(
                f"{path} measures {', '.join(held) or 'no recipe'}, which is not what is simulated: "
                f"{', '.join(evidence)}. Name its recipe with --recipe, or leave it out."
            )
    return evidence
