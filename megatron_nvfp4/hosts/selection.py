"""Applies one recipe to every Megatron model that this process builds.

Hosts share no extension point, so this wraps the two model constructors and the schedules; and, for
`megatron.training`, its checkpoints. It is the only patch that runs on a GPU.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import schedules

from megatron_nvfp4.checkpoints.locate import iteration_folder, latest_checkpoint
from megatron_nvfp4.checkpoints.record import read_record, refuse_other_recipe, write_record
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.recipe import Recipe, load_recipe
from megatron_nvfp4.targets.bitwise import bitwise_from_environment
from megatron_nvfp4.targets.limits import Setup, require_within_limits
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE
from megatron_nvfp4.trainer.quantize.apply import applied_to, apply_recipe
from megatron_nvfp4.trainer.quantize.weight_quantizer import fixed_weights

_SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_with_interleaving",
    "forward_backward_pipelining_without_interleaving",
)


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    allow_split_scales: bool = False
    hf_layers: int | None = None
    change_recipe: bool = False
    bitwise: bool = False


@dataclass
class Selection:
    recipe: Recipe
    options: Any = field(default_factory=Options)
    models_reached: int = 0
    framework: str | None = None
    """The RL framework whose own engines sample for these models."""
    _waiting: list[Any] = field(default_factory=list)

    def chunk_built(self, chunk: Any) -> None:
        """A rank's virtual stages are built in order, and the recipe needs them together."""
        chunk.register_forward_pre_hook(self._require_recipe)
        stage, stages = getattr(chunk, "vp_stage", None), chunk.config.virtual_pipeline_model_parallel_size
        self._waiting = [*self._waiting, chunk] if stage else [chunk]
        if stage is None or stage == (stages or 1) - 1:
            chunks, self._waiting = self._waiting, []
            plan = apply_recipe(
                chunks,
                self.recipe,
                backend=self.options.backend,
                allow_split_scales=self.options.allow_split_scales,
                hf_layers=self.options.hf_layers,
                bitwise=self.options.bitwise or bitwise_from_environment(),
            )
            require_within_limits(Setup(plan=plan, other_tool=self.framework))
            self.models_reached += 1

    def _require_recipe(self, chunk: Any, _: Any) -> None:
        if applied_to(chunk) is None:
            raise RunError(
                f"Recipe '{self.recipe.name}' never reached this model: its last virtual stage was not "
                "built. Call apply_recipe on its chunks in the script."
            )


_selected: list[Selection] = []


def select(selection: Selection) -> ExitStack:
    """Holds for the life of the process, unless the returned stack is closed."""
    stack = ExitStack()
    if _selected:
        if _selected[0].recipe != selection.recipe:
            raise InputError(
                f"Both '{_selected[0].recipe.name}' and '{selection.recipe.name}' were chosen as the recipe. "
                "Name one, in one place."
            )
        return stack
    _selected.append(selection)
    stack.callback(_selected.clear)
    for model_class in _model_classes():
        stack.enter_context(
            patch.object(model_class, "__init__", _then(model_class.__init__, selection.chunk_built))
        )
    for name in _SCHEDULES:
        stack.enter_context(patch.object(schedules, name, _reusing_weights(getattr(schedules, name))))
    if training := sys.modules.get("megatron.training.training"):
        replacements = {
            "save_checkpoint": _recording_recipe(training.save_checkpoint),
            "load_checkpoint": _checking_recipe(training.load_checkpoint, selection),
        }
        for name, replacement in replacements.items():
            stack.enter_context(patch.object(training, name, replacement))
    return stack


def select_from_environment(framework: str) -> ExitStack:
    if not os.environ.get(RECIPE_VARIABLE):
        raise InputError(
            f"{RECIPE_VARIABLE} is not set in this worker. Add it to the variables that Ray passes on."
        )
    stack = select(Selection(load_recipe(os.environ[RECIPE_VARIABLE])))
    _selected[0].framework = framework  # a flag may have made the selection already
    return stack


def _model_classes() -> list[type[Any]]:
    try:
        from megatron.core.models.hybrid.hybrid_model import HybridModel
    except ModuleNotFoundError:  # older releases call it MambaModel
        from megatron.core.models.mamba import MambaModel as HybridModel
    return [GPTModel, HybridModel]


def _then(constructor: Callable[..., None], built: Callable[[Any], None]) -> Callable[..., None]:
    @wraps(constructor)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        built(self)

    return construct


def _reusing_weights(schedule: Callable[..., Any]) -> Callable[..., Any]:
    """No optimizer runs inside a schedule, so its microbatches share their quantized weights."""

    @wraps(schedule)
    def run(*, model: Any, **options: Any) -> Any:
        with fixed_weights(model):
            return schedule(model=model, **options)

    return run


def _recording_recipe(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def save_with_recipe(iteration: int, model: Any, *args: Any, **kwargs: Any) -> Any:
        root, applied = kwargs.get("save") or _checkpoint_settings().save, applied_to(model)
        if not (root and applied and dist.get_rank() == 0) or kwargs.get("non_persistent_ckpt"):
            return save(iteration, model, *args, **kwargs)
        # Megatron wants the iteration's folder empty, so until the save is done the root speaks for it.
        Path(root).mkdir(parents=True, exist_ok=True)
        write_record(Path(root), applied.numbered.plan)
        result = save(iteration, model, *args, **kwargs)
        if (folder := iteration_folder(Path(root), iteration)).is_dir():
            write_record(folder, applied.numbered.plan)
        return result

    return save_with_recipe


def _checking_recipe(load: Callable[..., Any], selection: Selection) -> Callable[..., Any]:
    @wraps(load)
    def load_same_recipe(model: Any, *args: Any, **kwargs: Any) -> Any:
        settings, applied = _checkpoint_settings(), applied_to(model)
        if settings.load and applied and not (settings.finetune or selection.options.change_recipe):
            root = Path(settings.load)
            folder = (
                iteration_folder(root, settings.ckpt_step) if settings.ckpt_step else latest_checkpoint(root)
            )
            if folder is not None:
                refuse_other_recipe(folder if read_record(folder) else root, applied.numbered.plan)
        return load(model, *args, **kwargs)

    return load_same_recipe


def _checkpoint_settings() -> Any:
    from megatron import training

    # Checkouts from before 0.21 keep the same names among the arguments.
    return (
        training.get_run_config().checkpoint if hasattr(training, "get_run_config") else training.get_args()
    )
