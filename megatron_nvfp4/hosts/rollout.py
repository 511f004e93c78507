"""What a framework's trainer does so that its engine can prove that both hold the same bytes."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.support import unshared_outer_scale
from megatron_nvfp4.recipe import load_recipe
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE, ROLLOUT_VARIABLE, is_switched_on
from megatron_nvfp4.trainer.quantize.apply import applied_to
from megatron_nvfp4.trainer.ranks import current_device
from megatron_nvfp4.transfer.digest_table import DigestTable


def engine_quantizes() -> bool:
    return is_switched_on(ROLLOUT_VARIABLE, os.environ)


def require_recipe_s_format(target: str, served: str) -> None:
    """For a job whose engine has no plugin, and would serve the format `served`."""
    recipe = load_recipe(os.environ[RECIPE_VARIABLE])
    formats = {precision.format for precision in recipe.precisions}
    if formats and served not in formats and ROLLOUT_VARIABLE not in os.environ:
        raise InputError(
            f"The trainer would compute '{recipe.name}', and the rollout engine {served.upper()}. Use the "
            f"settings of `megatron-nvfp4 emit --for {target} --plugin`, or set {ROLLOUT_VARIABLE}=0 to "
            "accept that."
        )


def digest_table(model: Any, checkpoint: str) -> DigestTable:
    """For the plan that `model` really runs. `checkpoint` has its Hugging Face config."""
    applied, shapes = applied_to(model), describe_model(checkpoint)
    if applied is None:
        raise RunError(f"{RECIPE_VARIABLE} never reached the trainer's model, so it computes in BF16.")
    if problem := unshared_outer_scale(applied.numbered.plan, shapes):
        raise InputError(problem)
    return DigestTable(applied.numbered.plan, shapes, current_device())


def with_digests(
    weights: Iterable[tuple[str, Tensor]], model: Any, checkpoint: str
) -> Iterator[tuple[str, Tensor]]:
    table = digest_table(model, checkpoint)
    yield from table.watch(weights)
    yield table.take()
