"""Checks a run's input, cheapest first, before any model is built."""

import os
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megatron_nvfp4.checkpoints.locate import named_checkpoint
from megatron_nvfp4.checkpoints.record import refuse_other_recipe
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import has_weights, model_folder
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.models.overrides import changes_depth
from megatron_nvfp4.models.planning import footprint
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan, load_recipe
from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.bitwise import notice_of, reason_against_bitwise
from megatron_nvfp4.rl.setup.config import Evaluation, Objective, RunConfig
from megatron_nvfp4.rl.setup.fingerprints import NO_WEIGHTS, fingerprints
from megatron_nvfp4.rl.setup.layout_check import check_layout
from megatron_nvfp4.rl.setup.resuming import SavedRun
from megatron_nvfp4.rl.setup.run import Run
from megatron_nvfp4.rl.setup.saved_settings import differences
from megatron_nvfp4.rl.setup.tasks import choose_tokenizer, prompts_task
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.rewards import find_reward
from megatron_nvfp4.tasks.sorting import SortingTask
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer, has_tokenizer


def prepare_run(
    config: RunConfig, out: Path | None, *, resume: bool = False, changes: Collection[str] = ()
) -> Run:
    """`changes` names what may differ from a resumed run's: its recipe, model, reward or data."""
    recipe = load_recipe(config.recipe)
    folder = RunFolder(out) if out else RunFolder.unused(recipe)
    folder.check(resume)
    check_engine(config)
    if config.tracking.wandb_project and not find_spec("wandb"):
        raise InputError("tracking.wandb_project needs the package wandb. Install megatron-nvfp4[wandb].")
    prompts, held_out_prompts = config.read_prompts(), config.read_held_out_prompts()
    reward, saved = find_reward(config.reward_name), SavedRun.latest(folder)
    shapes, plan = check_layout(config, ranks := int(os.environ.get("WORLD_SIZE", "1")))
    own_checkpoint, earlier = (saved.checkpoint, saved.config) if saved else (None, None)
    if saved:
        saved.require_same_settings(config)
        shapes, plan = _resumed_model(config, saved, shapes, ranks, "model" in changes)
        if "recipe" not in changes:
            refuse_other_recipe(saved.checkpoint, plan)
    megatron_checkpoint = None if own_checkpoint else _starting_checkpoint(config)
    _check_memory(config, shapes, plan)

    from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource  # imports torch
    from megatron_nvfp4.sampler.skeleton import transformers_config
    from megatron_nvfp4.trainer.quantize.backends import choose_backend

    _check_megatron()
    hf_config = transformers_config(shapes)
    architecture = architecture_of(hf_config, shapes)
    not_bitwise = None
    if config.bitwise == "auto":
        uses_te = config.backend == "te" or choose_backend(config.backend, plan).name == "te"
        not_bitwise = reason_against_bitwise(config, shapes, plan, earlier, uses_te)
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
        hf_weights = HuggingFaceSource(files, shapes, shortened=changes_depth(config.model_overrides))
        hf_weights.require_described()
    config = with_absolute_paths(config)
    found = fingerprints(config, files, prompts)
    before = saved.compare(config, found, changes, reward.reads_row) if saved else {}
    if found["weights"] == NO_WEIGHTS:  # a resumed run no longer needs them
        found["weights"] = before.get("weights", NO_WEIGHTS)
    task, held_out = _tasks(config, prompts, held_out_prompts, files, shapes, hf_config)
    return Run(
        config=config,
        plan=plan,
        shapes=shapes,
        hf_config=hf_config,
        architecture=architecture,
        task=task,
        held_out=held_out,
        reward=reward,
        folder=folder,
        resume=resume,
        fingerprints=found,
        saved=saved,
        saved_fingerprints=before,
        why_not_bitwise=not_bitwise,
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


def check_engine(config: RunConfig) -> None:
    kind, urls = config.engine.kind, config.engine.urls
    if kind != "builtin" and not urls:
        raise InputError(f"engine.kind is {kind}, but engine.urls is empty. List the servers there.")
    if kind == "builtin" and urls:
        raise InputError("engine.urls is set, but the built-in sampler would run. Set engine.kind=sglang.")
    if kind == "vllm" and (config.engine.check == "checksum" or config.engine.transport == "tensors"):
        raise InputError("vLLM has no checksum check and no tensors transport. Leave those settings at auto.")
    if len(set(urls)) < len(urls):
        raise InputError("engine.urls names a server twice. List each once.")


def _resumed_model(
    config: RunConfig, saved: SavedRun, shapes: ModelShapes, ranks: int, may_change: bool
) -> tuple[ModelShapes, PrecisionPlan]:
    """Unchanged overrides mean what they meant to the release that saved the run."""
    overrides = config.model_overrides
    if may_change or not overrides or overrides != saved.config.model_overrides:
        saved.require_same_architecture(shapes, (), may_change)
        return check_layout(config, ranks)
    written = read_model_config(config.model)
    touched = [key for key in written if key in overrides or written[key] != shapes.config[key]]
    saved.require_same_architecture(shapes, [*touched, "layer_types"], may_change)
    return check_layout(
        config.model_copy(update={"model": str(saved.checkpoint), "model_overrides": {}}), ranks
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
    offloads = config.optimizer.offload and torch.cuda.is_available()
    needed = (
        copies * size.bf16_bytes
        + size.packed_bytes * (config.engine.kind == "builtin")
        + trainable * (4 if offloads else 16 if config.optimizer.name == "adam" else 8)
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
    shapes: ModelShapes,
    hf_config: Any,
) -> tuple[PromptsTask | SortingTask, PromptsTask | None]:
    """To train on, and to evaluate on."""
    tokenizer = choose_tokenizer(config, files, shapes, hf_config) if prompts else ByteTokenizer()
    if config.rollout.template_options and isinstance(tokenizer, ByteTokenizer):
        raise InputError("rollout.template_options is set, but no chat template is in use. Remove it.")
    if held_out and not prompts and has_tokenizer(files) and not config.byte_tokens:
        raise InputError(
            "evaluation.prompts is set, but the run would train on the sorting task and read them as bytes. "
            "Name the training data with --prompts, or set byte_tokens=true."
        )
    size = hf_config.vocab_size
    task = (
        prompts_task(config, prompts, tokenizer, size)
        if prompts
        else SortingTask(config.sorting, config.seed, size)
    )
    return task, prompts_task(config, held_out, tokenizer, size) if held_out else None


def notices(run: Run) -> Iterator[str]:
    if run.bitwise or run.why_not_bitwise:
        yield notice_of(run.why_not_bitwise) if run.why_not_bitwise else "Bitwise mode is on."
    if run.config.prompts and isinstance(run.task.tokenizer, ByteTokenizer):
        yield "No tokenizer is in use, so each byte of a prompt is a token."
    if run.hf_weights and not run.config.prompts:
        yield "There are no prompts, so the model learns the sorting task, with bytes as its tokens."
    if run.saved:
        now = run.config.model_copy(update={"job": run.saved.config.job})
        yield from (f"Changing {difference}." for difference in differences(run.saved.config, now))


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
