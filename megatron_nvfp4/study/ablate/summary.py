"""An ablation's figures, from the files of the runs that have ended."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_nvfp4.rl.output.plot import PANELS
from megatron_nvfp4.study.ablate.design import Arm, Design
from megatron_nvfp4.study.ablate.stored import FORMAT_VERSION, GradientAngles

_WINDOW, _FEWEST = 10, 5

Metrics = list[dict[str, Any]]


@dataclass(frozen=True)
class SpikeRule:
    factor: float = 3.0

    def __str__(self) -> str:
        return (
            f"A spike is a step with a skipped update, or with a gradient norm above {self.factor:g} times "
            f"the median of the {_WINDOW} nonzero norms before it (of at least {_FEWEST})."
        )

    def count(self, metrics: Metrics) -> int:
        spikes = 0
        earlier: list[float] = []
        for line in metrics:
            norm = line["grad_norm"] or 0
            usual = statistics.median(earlier[-_WINDOW:]) if len(earlier) >= _FEWEST else math.inf
            spikes += bool(line["skipped_updates"]) or norm > self.factor * usual
            earlier += [norm] if norm else []  # a step without signal has none
        return spikes


def summarize(design: Design, spikes: SpikeRule) -> dict[str, Any]:
    recipes = {arm.name: _summarize_arm(design, arm, spikes) for arm in design.arms}
    reference, *others = recipes.values()
    for figures in others:
        figures |= _against_bf16(figures, reference)
    return {
        "version": FORMAT_VERSION,
        "settings": design.settings,
        "layers": len(design.shapes.layer_names),
        "parameters": design.shapes.parameters,
        "steps": design.config.steps,
        "seeds": list(design.seeds),
        "spike_rule": str(spikes),
        "recipes": recipes,
    }


def _summarize_arm(design: Design, arm: Arm, spikes: SpikeRule) -> dict[str, Any]:
    ended = [seed for seed in design.seeds if design.has_ended(arm, seed)]
    runs = {seed: arm.run_folder(seed).read_metrics() for seed in ended}
    diverged = [seed for seed in ended if arm.divergence_file(seed).exists()]
    fifth = max(design.config.steps // 5, 1)
    finals = {
        str(seed): statistics.fmean(line["reward"] for line in metrics[-fifth:])
        for seed, metrics in runs.items()
        if seed not in diverged
    }
    lines = [line for metrics in runs.values() for line in metrics]
    gradient = GradientAngles.read(arm.gradient_file)
    return {
        "runs": len(ended),
        "diverged": diverged,
        "final_rewards": finals,
        "final_reward": _spread(list(finals.values())),
        "spikes": sum(map(spikes.count, runs.values())),
        **{
            name: _spread([line[name] for line in lines])["mean"]
            for name in ("grad_norm", "logprob_gap", "kl")
        },
        "backward": sorted(
            {precision.backward for precision in arm.plan.precisions() if precision.quantized}
        ),
        "gradient_angle_degrees": gradient.degrees,
        "device": gradient.device,
        "steps_with_signal": sum(bool(line["groups_with_signal"]) for line in lines),
        "curves": {
            name: [
                _spread([metrics[step][name] for metrics in runs.values() if step < len(metrics)])
                for step in range(design.config.steps)
            ]
            for name in PANELS
        },
    }


def _against_bf16(figures: dict[str, Any], bf16: dict[str, Any]) -> dict[str, Any]:
    """Runs of one seed see the same prompts and draw the same random numbers, so they are paired."""
    finals, reference = figures["final_rewards"], bf16["final_rewards"]
    differences = [finals[seed] - reference[seed] for seed in finals if seed in reference]
    paired, verdict = _spread(differences), None
    if figures["diverged"]:
        verdict = "diverged"
    elif finals and not (figures["steps_with_signal"] and bf16["steps_with_signal"]):
        verdict = "nothing learnt"
    elif finals and len(reference) > 1:
        mean = statistics.fmean(finals.values())
        verdict = "below" if mean < min(reference.values()) else "within"
        verdict = "above" if mean > max(reference.values()) else verdict
    error = None if paired["deviation"] is None else paired["deviation"] / math.sqrt(len(differences))
    return {"difference": paired["mean"], "difference_error": error, "against_bf16": verdict}


def _spread(values: Sequence[float | None]) -> dict[str, float | None]:
    known = [value for value in values if value is not None]
    return {
        "mean": statistics.fmean(known) if known else None,
        "deviation": statistics.stdev(known) if len(known) > 1 else None,
        "lowest": min(known, default=None),
        "highest": max(known, default=None),
    }
