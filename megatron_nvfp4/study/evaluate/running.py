"""Samples and scores the prompts under each recipe in turn."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager

import torch.distributed as dist

from megatron_nvfp4.checkpoints.packed_weights import packed_weights
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.evaluation import evaluate
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.sampling import Outcome, Sampler, ScoredSampler
from megatron_nvfp4.sampler.engine import BuiltInSampler
from megatron_nvfp4.study.evaluate.request import Request
from megatron_nvfp4.tasks.reward_pool import RewardPool
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer
from megatron_nvfp4.trainer.ranks import current_device, free_memory, process_group

_VERSION = 0


def outcomes_by_recipe(request: Request) -> dict[str, list[Outcome]] | None:
    """On the first rank. The built-in sampler gives every recipe the same random draws."""
    config, outcomes = request.config, {}
    with closing(RewardPool(request.reward, config.scoring)) as rewards, process_group():
        display = Display(shown=dist.get_rank() == 0)
        if isinstance(request.task.tokenizer, ByteTokenizer):
            display.say("No tokenizer is in use, so each byte of a prompt is a token.")
        for name, plan in request.plans.items():
            display.say(f"Evaluating {len(request.task.problems)} prompts under {name}.")
            outcomes[name] = _evaluate(request, plan, rewards)
            free_memory()
        return outcomes if dist.get_rank() == 0 else None


def _evaluate(request: Request, plan: PrecisionPlan, rewards: RewardPool) -> list[Outcome]:
    config = request.config
    with _sampler(request, plan) as sampler:
        scored = ScoredSampler(sampler, request.task.tokenizer, rewards, config.seed)
        return evaluate(scored, request.task, config.evaluation, config.rollout, _VERSION)


def _sampler(request: Request, plan: PrecisionPlan) -> AbstractContextManager[Sampler]:
    if request.config.engine.kind == "builtin":
        return _built_in(request, plan)
    from megatron_nvfp4.study.evaluate.servers import on_servers

    return on_servers(request, plan, _VERSION)


@contextmanager
def _built_in(request: Request, plan: PrecisionPlan) -> Iterator[Sampler]:
    device = current_device()
    sampler = BuiltInSampler(request.hf_config, request.shapes, plan, device, request.config.bitwise is True)
    for weight in packed_weights(request.source, plan, request.shapes, device):
        sampler.load(weight.id, weight.stack())
    sampler.publish(_VERSION)
    yield sampler
