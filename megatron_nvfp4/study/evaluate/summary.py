"""Means and their standard errors. A prompt's samples are not independent, so each prompt counts once."""

import math
from collections.abc import Sequence
from itertools import batched
from statistics import fmean, stdev
from typing import Any

from megatron_nvfp4.rl.output.outcomes import outcome_metrics
from megatron_nvfp4.rl.sampling import Outcome

FORMAT_VERSION = 1


def summarize(outcomes: dict[str, list[Outcome]], samples_per_prompt: int) -> dict[str, Any]:
    """Each recipe's difference from the first is taken prompt by prompt."""
    means = {name: _by_prompt(found, samples_per_prompt) for name, found in outcomes.items()}
    first_name, first = next(iter(means.items()))
    recipes = {}
    for name, found in outcomes.items():
        own = list(means[name].values())
        recipes[name] = outcome_metrics(found) | {
            "reward": fmean(own),
            "standard_error": _standard_error(own),
        }
        differences = [means[name][prompt] - first[prompt] for prompt in first if prompt in means[name]]
        if name != first_name and differences:
            recipes[name] |= {
                "difference": fmean(differences),
                "difference_standard_error": _standard_error(differences),
            }
    prompts = len(outcomes[first_name]) // samples_per_prompt
    return {
        "version": FORMAT_VERSION,
        "prompts": prompts,
        "samples_per_prompt": samples_per_prompt,
        "recipes": recipes,
    }


def table(report: dict[str, Any]) -> list[list[str]]:
    def shown(value: float | None, error: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign}.3f}" + ("" if error is None else f" ± {error:.3f}")

    rows = [["Recipe", "Reward", f"To {next(iter(report['recipes']))}", "Response tokens", "Truncated"]]
    for name, found in report["recipes"].items():
        difference = shown(found.get("difference"), found.get("difference_standard_error"), "+")
        length, truncated = f"{found['response_length']:.1f}", f"{found['truncated_share']:.0%}"
        rows.append([name, shown(found["reward"], found["standard_error"]), difference, length, truncated])
    return rows


def _by_prompt(outcomes: list[Outcome], samples: int) -> dict[int, float]:
    groups = ([one.reward for one in group if one.reward is not None] for group in batched(outcomes, samples))
    return {prompt: fmean(rewards) for prompt, rewards in enumerate(groups) if rewards}


def _standard_error(values: Sequence[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
