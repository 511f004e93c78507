"""What a step records of its samples: metrics of all, and transcripts of a few."""

from statistics import fmean
from typing import Any

from megatron_nvfp4.rl.sampling import Outcome
from megatron_nvfp4.tasks.reward_pool import Failure
from megatron_nvfp4.tasks.rewards import Score
from megatron_nvfp4.tasks.tokenizers import Tokenizer


def outcome_metrics(outcomes: list[Outcome], prefix: str = "") -> dict[str, float]:
    scores = [outcome.score for outcome in outcomes if isinstance(outcome.score, Score)]
    metrics = {
        "reward": sum(score.total for score in scores) / len(scores),
        "truncated_share": fmean(outcome.truncated for outcome in outcomes),
        "response_length": fmean(len(outcome.sample.response) for outcome in outcomes),
        "failed_rewards": len(outcomes) - len(scores),
    }
    for name in sorted({name for score in scores for name in score.parts}):
        metrics[f"reward/{name}"] = fmean(score.parts[name] for score in scores if name in score.parts)
    return {prefix + name: value for name, value in metrics.items()}


def transcripts(
    outcomes: list[Outcome], count: int, tokenizer: Tokenizer, **common: Any
) -> list[dict[str, Any]]:
    """Of samples from all over the batch. Those whose reward failed come first."""
    spread = outcomes[:: max(1, len(outcomes) // max(count, 1))]
    failed = [outcome for outcome in outcomes if isinstance(outcome.score, Failure)]
    chosen = [*failed, *(outcome for outcome in spread if isinstance(outcome.score, Score))][:count]
    return [
        {
            **common,
            "prompt": tokenizer.spell(outcome.sample.prompt),
            "response": tokenizer.decode(outcome.sample.response),
            "label": outcome.label,
            "truncated": outcome.truncated,
            "reward": outcome.reward,
            **(
                {"parts": score.parts} | ({"texts": score.texts} if score.texts else {})
                if isinstance(score := outcome.score, Score)
                else {"failure": score.reason}
            ),
        }
        for outcome in chosen
    ]
