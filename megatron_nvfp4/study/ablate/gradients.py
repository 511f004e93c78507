"""How far a recipe's policy gradient points from BF16's, at the same weights and on the same samples."""

import math
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from megatron_nvfp4.models import plan_model
from megatron_nvfp4.recipe import Precision, Site
from megatron_nvfp4.rl.learner import policies
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.loop import Loop
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.setup.config import Asynchronous, Objective, RunConfig
from megatron_nvfp4.rl.setup.run import Run
from megatron_nvfp4.study.ablate.stored import BACKWARD_MODES, GradientAngles
from megatron_nvfp4.trainer.ranks import free_memory


def for_one_gradient(config: RunConfig) -> dict[str, Any]:
    """The changes that give one fresh batch, and whole gradients on every replica."""
    plain = {"name": "sgd", "distributed": False, "overlap_communication": False, "updates_per_step": 1}
    return {
        "optimizer": config.optimizer.model_copy(update=plain),
        "rollout": config.rollout.model_copy(update={"replay_routing": False, "dynamic_sampling": False}),
        "asynchronous": Asynchronous(),
        "objective": Objective(),
    }


class ReferenceGradient:
    """Of the first batch that `run` samples. All ranks must use this together."""

    def __init__(self, run: Run) -> None:
        with closing(Loop(run, quiet=True)) as loop:
            self._batches = loop.schedule.next_batch(0)[0].batches
        self._norm = self._backward(loop.trainer)
        self._gradients = [gradient.to("cpu", copy=True) for gradient in loop.trainer.gradients]
        self._angles: dict[tuple[tuple[Site, Precision], ...], float | None] = {}

    @property
    def is_zero(self) -> bool:
        return self._norm == 0

    def angles(self, run: Run) -> GradientAngles:
        """Under each backward mode, with the recipe's own forward."""
        recipe, degrees = run.plan.recipe, {}
        for mode in BACKWARD_MODES:
            rules = tuple(
                replace(rule, precision=replace(rule.precision, backward=mode))
                if rule.precision.quantized
                else rule
                for rule in recipe.rules
            )
            plan = plan_model(replace(recipe, rules=rules), run.shapes)
            decided = (*plan.items(), *plan.cache_items())
            arithmetic = tuple((site, replace(precision, name="")) for site, precision in decided)
            if arithmetic not in self._angles:
                self._angles[arithmetic] = self._angle(replace(run, plan=plan))
            degrees[mode] = self._angles[arithmetic]
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        return GradientAngles(device=device, degrees=degrees)

    def _angle(self, run: Run) -> float | None:
        free_memory()
        chunks = policies.unfilled_policy(run.policy, quiet=True)
        policies.fill_starting_weights(chunks, run.policy, run.starting_weights, Display(shown=False))
        config = run.config
        trainer = Trainer(chunks, config.optimizer, run.architecture.vocab_size, config.rollout.temperature)
        norm = self._backward(trainer)
        for gradient, reference in zip(trainer.gradients, self._gradients, strict=True):
            gradient -= reference.to(gradient.device)
        # From three norms, since Megatron's norm counts each parameter once under any layout.
        distance = _norm(trainer)
        if not (0 < norm * self._norm < math.inf):
            return None
        cosine = (norm**2 + self._norm**2 - distance**2) / (2 * norm * self._norm)
        return math.degrees(math.acos(max(-1, min(1, cosine))))

    def _backward(self, trainer: Trainer) -> float:
        trainer.backward(self._batches, lambda batch, logprobs: -batch.per_token["advantages"] * logprobs)
        return _norm(trainer)


def _norm(trainer: Trainer) -> float:
    trainer.optimizer.prepare_grads()
    return float(trainer.optimizer.get_grad_norm())
