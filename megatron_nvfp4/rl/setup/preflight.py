"""Checks a run's input, cheapest first, before any model is built."""

import os
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

from megatron_nvfp4.checkpoints.locate import named_checkpoint
from megatron_nvfp4.checkpoints.record import refuse_other_recipe
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import has_weights, model_folder, prompts_file
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.models.planning import footprint
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan, load_recipe
from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import RunConfig, load_run_config
from megatron_nvfp4.rl.setup.layout_check import check_layout
from megatron_nvfp4.rl.setup.run import Run
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.prompts import Prompt, read_prompts
from megatron_nvfp4.tasks.rewards import find_reward
from megatron_nvfp4.tasks.sorting import SortingTask
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer, ModelTokenizer, has_tokenizer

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
    prompts = read_prompts(prompts_file(config.prompts)) if config.prompts else None
    reward = find_reward(config.reward or ("math" if prompts else "exact"))
    shapes, plan = check_layout(config, int(os.environ.get("WORLD_SIZE", "1")))
    own_checkpoint = folder.latest_checkpoint()
    if own_checkpoint:
        _check_resumable(config, folder)
        _check_same_model(own_checkpoint, shapes)
        if not change_recipe:
            refuse_other_recipe(own_checkpoint, plan)
    megatron_checkpoint = None if own_checkpoint else _starting_checkpoint(config)
    _check_memory(config, shapes, plan)

    from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource  # imports torch
    from megatron_nvfp4.sampler.skeleton import transformers_config

    hf_config = transformers_config(shapes)
    architecture = architecture_of(hf_config, shapes)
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
    return Run(
        config=with_absolute_paths(config),
        plan=plan,
        shapes=shapes,
        hf_config=hf_config,
        architecture=architecture,
        task=_task(config, prompts, files, shapes.config, architecture.vocab_size),
        reward=reward,
        folder=folder,
        resume=resume,
        own_checkpoint=own_checkpoint,
        megatron_checkpoint=megatron_checkpoint,
        hf_weights=hf_weights,
    )


def _check_engine(config: RunConfig) -> None:
    kind, urls = config.engine.kind, config.engine.urls
    if kind == "sglang" and not urls:
        raise InputError("engine.kind is sglang, but engine.urls is empty. List the servers there.")
    if kind == "builtin" and urls:
        raise InputError("engine.urls is set, but the built-in sampler would run. Set engine.kind=sglang.")
    if len(set(urls)) < len(urls):
        raise InputError("engine.urls names a server twice. List each once.")


def _check_resumable(config: RunConfig, folder: RunFolder) -> None:
    earlier = load_run_config(folder.settings)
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


def _task(
    config: RunConfig, prompts: list[Prompt] | None, files: Path, written: dict[str, Any], vocab_size: int
) -> PromptsTask | SortingTask:
    if prompts is None:
        return SortingTask(config.sorting, config.seed, vocab_size)
    if has_weights(files) and not has_tokenizer(files):
        raise InputError(
            f"{config.model} has no tokenizer, which --prompts needs. Save it beside the weights."
        )
    tokenizer = (
        ModelTokenizer(files, written, config.rollout.chat_template)
        if has_tokenizer(files)
        else ByteTokenizer()
    )
    return PromptsTask(prompts, tokenizer, config.seed, config.rollout.max_prompt_tokens, vocab_size)


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """So that the copy in the run's folder resumes from any working directory."""
    paths = {
        key: Path(value).expanduser()
        for key in ("model", "prompts", "load")
        if (value := getattr(config, key))
    }
    return config.model_copy(
        update={key: str(path.resolve()) for key, path in paths.items() if path.exists()}
    )
