"""Checks what `evaluate` is asked to do, before any weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.checkpoints.locate import Located, locate
from megatron_nvfp4.checkpoints.megatron import MegatronSource
from megatron_nvfp4.checkpoints.packed_weights import Export, weight_format
from megatron_nvfp4.checkpoints.record import read_record
from megatron_nvfp4.checkpoints.source import Source
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document
from megatron_nvfp4.files.hub import model_folder
from megatron_nvfp4.files.settings import command_line_changes
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.architecture import require_trainable
from megatron_nvfp4.models.overrides import changes_depth, with_overrides
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.weight_names import WeightNames
from megatron_nvfp4.recipe import PrecisionPlan, Recipe
from megatron_nvfp4.rl.setup.config import RunConfig, load_run_config, merge_layers
from megatron_nvfp4.rl.setup.preflight import check_engine
from megatron_nvfp4.rl.setup.saved_settings import leaves
from megatron_nvfp4.rl.setup.tasks import BYTE_VALUES, choose_tokenizer, prompts_task
from megatron_nvfp4.sampler.skeleton import transformers_config
from megatron_nvfp4.targets.checkpoint import exported_recipe
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.rewards import Reward, find_reward
from megatron_nvfp4.tasks.tokenizers import has_tokenizer

# What a run passes on to its evaluation.
_FROM_A_RUN = {
    "reward",
    "seed",
    "trust_remote_code",
    "byte_tokens",
    "data",
    "scoring",
    "evaluation",
    "rollout",
}
# Of those, what describes the run's own files.
_OF_ITS_DATA = {
    "data": {"subset", "split"},
    "evaluation": {"prompt_column", "label_column", "subset", "split"},
}
_ELSEWHERE = {"model": "MODEL", "load": "MODEL", "recipe": "--recipe"}


@dataclass(frozen=True, kw_only=True)
class Request:
    config: RunConfig
    shapes: ModelShapes
    hf_config: Any
    plans: dict[str, PrecisionPlan]
    """By the recipes' names as they were given."""
    source: Source | Export
    task: PromptsTask
    reward: Reward


def check_request(
    model: str, prompts: str | None, recipes: Sequence[str], overrides: Sequence[str]
) -> Request:
    located = locate(model)
    config = _settings(located, prompts, overrides)
    check_engine(config)
    held_out, reward = config.read_held_out_prompts(), find_reward(config.reward or "math")
    if held_out is None:
        raise InputError("There are no prompts to evaluate on. Name them with --prompts.")
    shapes = describe_model(with_overrides(located.shapes.config, config.model_overrides))
    require_trainable(shapes)
    exported = exported_recipe(shapes, model)
    plans = {
        name: plan_model(recipe, shapes) for name, recipe in _recipes(located, exported, recipes).items()
    }
    if config.engine.kind != "builtin" and len(plans) > 1:
        raise InputError(
            "A server computes one recipe. Name that one with --recipe, and evaluate each in turn."
        )
    if exported:
        _require_exported_weights(model, plans, plan_model(exported, shapes), shapes)
    hf_config, files = transformers_config(shapes), _tokenizer_folder(located)
    if hf_config.vocab_size <= BYTE_VALUES and not has_tokenizer(files):  # as in an export of the demo
        config = config.model_copy(update={"byte_tokens": True})
    tokenizer = choose_tokenizer(config, files, shapes, hf_config)
    return Request(
        config=config,
        shapes=shapes,
        hf_config=hf_config,
        plans=plans,
        task=prompts_task(config, held_out, tokenizer, hf_config.vocab_size),
        source=Export(located.weights_folder()) if exported else _unpacked(located, shapes, config),
        reward=reward,
    )


def _settings(located: Located, prompts: str | None, overrides: Sequence[str]) -> RunConfig:
    changes = command_line_changes(overrides, prompts=prompts)
    named = {key for change in changes for key in leaves(change.data)}
    for key in (key for key in _ELSEWHERE if (key,) in named):
        raise InputError(f"--set {key} has no effect on `evaluate`. Give it as {_ELSEWHERE[key]}.")
    base: dict[str, Any] = {"recipe": "bf16", "model": located.origin() or located.model}
    if checkpoint := located.training_checkpoint:
        base["load"] = str(checkpoint)
    if (settings := located.run_settings()) and settings.exists():
        left_out = _OF_ITS_DATA if ("prompts",) in named else None
        base |= load_run_config(settings).model_dump(
            include=_FROM_A_RUN, exclude=left_out, exclude_defaults=True
        )
    config = merge_layers([Document(base, {(): located.model})], changes)
    # Here there is only one set of prompts, so the keys for training describe it too.
    evaluation: dict[str, Any] = {}
    if config.prompts:
        evaluation = {"prompts": config.prompts, "split": config.evaluation.split or config.data.split}
    for key in ("samples_per_prompt", "temperature"):
        if ("rollout", key) in named and ("evaluation", key) not in named:
            evaluation[key] = getattr(config.rollout, key)
    return config.model_copy(update={"evaluation": config.evaluation.model_copy(update=evaluation)})


def _recipes(located: Located, exported: Recipe | None, given: Sequence[str]) -> dict[str, str | Recipe]:
    if given:
        return {name: name for name in given}
    if exported:
        return {exported.name: exported}
    record = read_record(located.training_checkpoint) if located.training_checkpoint else None
    own: dict[str, str | Recipe] = {record.recipe.name: record.recipe} if record else {"nvfp4-rl": "nvfp4-rl"}
    return {"bf16": "bf16", **own}


def _require_exported_weights(
    model: str, plans: dict[str, PrecisionPlan], exported: PrecisionPlan, shapes: ModelShapes
) -> None:
    for name, plan in plans.items():
        for weight in WeightNames(shapes):
            if weight_format(plan, weight) != weight_format(exported, weight):
                raise InputError(
                    f"{model} holds the weights of '{exported.recipe.name}', and '{name}' has others (first "
                    f"{weight.id}). To compare recipes, name the model or the run that it was exported from."
                )


def _tokenizer_folder(located: Located) -> Path:
    if located.training_checkpoint is None:
        return located.weights_folder()
    origin = located.origin()
    is_gone = origin is None or (Path(origin).is_absolute() and not Path(origin).exists())
    if is_gone:
        raise InputError(
            f"The model that {located.model} began with was not found, so there is no tokenizer. Export the "
            "run with --recipe bf16 and --config MODEL, and evaluate that."
        )
    return model_folder(str(origin))


def _unpacked(located: Located, shapes: ModelShapes, config: RunConfig) -> Source:
    if located.training_checkpoint:
        return MegatronSource(located.training_checkpoint, shapes)
    shortened = changes_depth(config.model_overrides)
    source = HuggingFaceSource(located.weights_folder(), shapes, shortened=shortened)
    source.require_described()
    return source
