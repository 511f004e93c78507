"""Scores a sampler's weights on held-out prompts. It needs no trainer."""

from dataclasses import replace

from megatron_nvfp4.rl.sampling import Outcome, ScoredSampler
from megatron_nvfp4.rl.setup.config import Evaluation, Rollout
from megatron_nvfp4.tasks.problems import PromptsTask


def evaluate(
    sampler: ScoredSampler, held_out: PromptsTask, settings: Evaluation, rollout: Rollout, weight_version: int
) -> list[Outcome]:
    """Prompt after prompt. The training data's position and random draws are left alone."""
    sampling = replace(
        rollout.sampling(held_out.tokenizer.stop_tokens),
        temperature=settings.temperature or rollout.temperature,
        return_routes=False,
    )
    named = {f"held out {number}": problem for number, problem in enumerate(held_out.problems)}
    return sampler.collect(sampler.order(named, settings.samples_per_prompt, sampling, weight_version))[0]
