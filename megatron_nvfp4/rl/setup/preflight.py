"""Checks a run's input, cheapest first, before any model is built."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

from megatron_nvfp4.checkpoints.locate import named_checkpoint
from megatron_nvfp4.checkpoints.record import refuse_other_recipe
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import has_weights, model_folder
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.models.planning import footprint
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan, load_recipe
from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import Evaluation, Objective, RunConfig, load_run_config
from megatron_nvfp4.rl.setup.layout_check import check_layout
from megatron_nvfp4.rl.setup.run import Run
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.rewards import find_reward
from megatron_nvfp4.tasks.sorting import SortingTask
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer, ModelTokenizer, Tokenizer, has_tokenizer

# Under other values of these, a checkpoint would not fit, or the data would silently start over.
_FIXED_ON_RESUME = (
    "seed",
    "optimizer.name",
    "optimizer.trainable_layers",
    "optimizer.distributed",
)


def prepare_run(
    config: RunConfig, out: Path | None, *, resume: bool = False, change_recipe: bool = False
) -> Run:
    recipe = load_recipe(config.recipe)
    folder = RunFolder(out) if out else RunFolder.unused(recipe)
    folder.check(resume)
    _check_engine(config)
    if config.tracking.wandb_project and not find_spec("wandb"):
        raise InputError("tracking.wandb_project needs the package wandb. Install megatron-nvfp4[wandb].")
    prompts, held_out_prompts = config.read_prompts(), config.read_held_out_prompts()
    reward = find_reward(config.reward or ("math" if prompts else "exact"))
    shapes, plan = check_layout(config, int(os.environ.get("WORLD_SIZE", "1")))
    own_checkpoint, earlier = folder.latest_checkpoint(), None
    if own_checkpoint:
        earlier = load_run_config(folder.settings)
        _check_resumable(config, earlier, folder)
        _check_same_model(own_checkpoint, shapes)
        if not change_recipe:
            refuse_other_recipe(own_checkpoint, plan)
    megatron_checkpoint = None if own_checkpoint else _starting_checkpoint(config)
    _check_memory(config, shapes, plan)

    from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource  # imports torch
    from megatron_nvfp4.rl.setup.bitwise import reason_against_bitwise
    from megatron_nvfp4.sampler.skeleton import transformers_config

    _check_megatron()
    hf_config = transformers_config(shapes)
    architecture = architecture_of(hf_config, shapes)
    not_bitwise = None
    if config.bitwise == "auto":
        not_bitwise = reason_against_bitwise(config, shapes, plan, hf_config, earlier)
    if not_bitwise:
        config = config.model_copy(update={"bitwise": False})
    files = model_folder(config.model)
    named_by_config = Path(config.model).expanduser().is_file()
    if not (has_weights(files) or named_by_config or own_checkpoint or megatron_checkpoint):
        raise InputError(
            f"{config.model} has no weights in safetensors format. Convert them, or name its config.json "
            "itself to start from random weights."
        )
    hf_weights = None
    if has_weights(files) and not (own_checkpoint or megatron_checkpoint):
        hf_weights = HuggingFaceSource(files, shapes, shortened="num_hidden_layers" in config.model_overrides)
        hf_weights.require_described()
    task, held_out = _tasks(config, prompts, held_out_prompts, files, shapes.config, architecture.vocab_size)
    return Run(
        config=with_absolute_paths(config),
        plan=plan,
        shapes=shapes,
        hf_config=hf_config,
        architecture=architecture,
        task=task,
        held_out=held_out,
        reward=reward,
        folder=folder,
        resume=resume,
        why_not_bitwise=not_bitwise,
        own_checkpoint=own_checkpoint,
        megatron_checkpoint=megatron_checkpoint,
        hf_weights=hf_weights,
    )


def _check_megatron() -> None:
    from megatron.core import package_info

    if (package_info.MAJOR, package_info.MINOR) < (0, 21):
        raise InputError(
            f"This command needs megatron-core 0.21, and {package_info.__version__} is installed. Use an "
            "environment with 0.21. On older releases, use `run`, `apply_recipe` and `WeightSync`."
        )


def _check_engine(config: RunConfig) -> None:
    kind, urls = config.engine.kind, config.engine.urls
    if kind == "sglang" and not urls:
        raise InputError("engine.kind is sglang, but engine.urls is empty. List the servers there.")
    if kind == "builtin" and urls:
        raise InputError("engine.urls is set, but the built-in sampler would run. Set engine.kind=sglang.")
    if len(set(urls)) < len(urls):
        raise InputError("engine.urls names a server twice. List each once.")


def _check_resumable(config: RunConfig, earlier: RunConfig, folder: RunFolder) -> None:
    for key in _FIXED_ON_RESUME:
        before, now = attrgetter(key)(earlier), attrgetter(key)(config)
        if before != now:
            raise InputError(
                f"{folder.path} was started with {key}={before}, not {now}. Keep it, or start a new run."
            )
    if config.objective.kl_coefficient and not folder.starting_policy.exists():
        raise InputError(
            f"{folder.path} was started without a KL penalty, so its starting policy was not kept. "
            "Set objective.kl_coefficient=0, or start a new run from its checkpoint with `load`."
        )


def _check_same_model(checkpoint: Path, shapes: ModelShapes) -> None:
    stored = read_model_config(checkpoint)
    if changed := sorted(key for key in stored | shapes.config if stored.get(key) != shapes.config.get(key)):
        raise InputError(
            f"{checkpoint} is of another model: the configs differ in {', '.join(changed[:5])}. "
            "Name the earlier model, or start a new run."
        )


def _starting_checkpoint(config: RunConfig) -> Path | None:
    if config.load is None:
        return None
    root = Path(config.load).expanduser()
    found = named_checkpoint(root)
    if found is None:
        raise InputError(
            f"load: {root} holds no Megatron distributed checkpoint. Give its folder, or a run's."
        )
    return found


def _check_memory(config: RunConfig, shapes: ModelShapes, plan: PrecisionPlan) -> None:
    """A lower bound for one rank, without activations: a run past it would only be killed later."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return
    import torch

    size, layers = footprint(plan, shapes), len(shapes.layer_names)
    trainable = size.parameters
    if selection := config.optimizer.trainable_layers:
        chosen = LayerSelection.parse(selection).decoder_layers(layers)
        trainable = sum(linear.parameters for linear in shapes.linears if linear.layer in chosen)
    copies = 1 + bool(config.objective.kl_coefficient) + config.asynchronous.keeps_sampled_policy
    needed = (
        copies * size.bf16_bytes
        + size.packed_bytes * (config.engine.kind == "builtin")
        + trainable * (16 if config.optimizer.name == "adam" else 8)
    )
    present = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if torch.cuda.is_available():
        present = torch.cuda.get_device_properties().total_memory
    if needed > 0.95 * present:
        raise InputError(
            f"Weights, gradients and optimizer need {needed / 1e9:,.1f} GB of the {present / 1e9:,.1f} GB "
            "here. Use more ranks, optimizer.trainable_layers or optimizer.name=sgd (see the config "
            "granite-cpu)."
        )


def _tasks(
    config: RunConfig,
    prompts: list[Prompt] | None,
    held_out: list[Prompt] | None,
    files: Path,
    written: dict[str, Any],
    vocab_size: int,
) -> tuple[PromptsTask | SortingTask, PromptsTask | None]:
    """To train on, and to evaluate on."""
    rollout = config.rollout
    tokenizer: Tokenizer = ByteTokenizer()
    if prompts and has_tokenizer(files):
        tokenizer = ModelTokenizer(files, written, rollout.chat_template, rollout.template_options)
    elif prompts and has_weights(files):
        raise InputError(
            f"{config.model} has no tokenizer, which --prompts needs. Save it beside the weights."
        )
    elif rollout.template_options:
        raise InputError("rollout.template_options is set, but no chat template is in use. Remove it.")

    def task_of(chosen: list[Prompt]) -> PromptsTask:
        limits = rollout.max_prompt_tokens, vocab_size, config.data.skip_long_prompts
        return PromptsTask(chosen, tokenizer, config.seed, *limits)

    task = task_of(prompts) if prompts else SortingTask(config.sorting, config.seed, vocab_size)
    return task, task_of(held_out) if held_out else None


def cautions(run: Run) -> Iterator[str]:
    """About settings that are allowed, but may not do what was meant."""
    config, positions = run.config, getattr(run.hf_config, "max_position_embeddings", None)
    if positions and run.task.longest + config.rollout.max_new_tokens > positions:
        yield (
            f"A prompt of {run.task.longest} tokens and a response of {config.rollout.max_new_tokens} "
            f"pass the model's {positions} positions. SGLang refuses such requests."
        )
    if run.held_out is None and config.evaluation != Evaluation():
        yield "evaluation.prompts is not set, so nothing is evaluated."
    if run.held_out is not None and isinstance(run.task, PromptsTask):
        held_out = {tuple(problem.tokens) for problem in run.held_out.problems}
        if seen := held_out.intersection(map(tuple, run.task.distinct_prompts)):
            yield f"{len(seen)} of the {len(held_out)} evaluation prompts are training prompts too."
    clips = config.objective.clip_low, config.objective.clip_high
    if config.optimizer.updates_per_step == 1 and clips != (Objective().clip_low, Objective().clip_high):
        yield "The clip acts from a step's second update on. Raise optimizer.updates_per_step above 1."


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """So that the copy in the run's folder resumes from any working directory."""

    def absolute(written: str | None) -> str | None:
        path = Path(written or "").expanduser()
        return str(path.resolve()) if written and path.exists() else written

    evaluation = config.evaluation.model_copy(update={"prompts": absolute(config.evaluation.prompts)})
    paths = {key: absolute(getattr(config, key)) for key in ("model", "prompts", "load")}
    return config.model_copy(update={**paths, "evaluation": evaluation})
