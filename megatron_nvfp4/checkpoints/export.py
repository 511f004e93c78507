"""Turns a checkpoint into the ModelOpt layout that SGLang and vLLM load, one matrix at a time."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from megatron_nvfp4.checkpoints.companions import read_companions
from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.checkpoints.locate import Located, locate
from megatron_nvfp4.checkpoints.megatron import MegatronSource
from megatron_nvfp4.checkpoints.model_card import with_model_card
from megatron_nvfp4.checkpoints.record import read_record, refuse_other_recipe
from megatron_nvfp4.checkpoints.source import Source
from megatron_nvfp4.checkpoints.writer import CheckpointWriter, describing_files, require_unused
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import Format
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.models.planning import quantized_linears
from megatron_nvfp4.models.shapes import EXPERT, Linear, ModelShapes
from megatron_nvfp4.models.support import unshared_outer_scale
from megatron_nvfp4.packing.modelopt import field_name, model_tensors, plain_stacks, scale_groups
from megatron_nvfp4.packing.pack import pack
from megatron_nvfp4.recipe import Precision, PrecisionPlan, Recipe, load_recipe
from megatron_nvfp4.targets.engine import STATIC_SCALE_WARNING

# What FlashInfer's TRT-LLM kernels need of an expert's input and of its inner width.
_KERNEL_ALIGNMENT = {"input": 256, "inner": 64}


class ExportWarning(UserWarning):
    """The export is valid, but an engine may not serve it as the recipe says."""


@dataclass(frozen=True)
class _Job:
    """Source tensors that share an outer scale, or a single one that stays as it is."""

    names: tuple[str, ...]
    format: Format | None = None
    dtype: str | None = None
    stack: tuple[str, int] | None = None
    """Instead they are joined into one tensor: its name, and its number of experts."""


def export_checkpoint(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] | Recipe | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    device: str = "auto",
    shard_bytes: int = 256 * 2**20,
    track: Callable[[range], Iterable[int]] = iter,
) -> PrecisionPlan:
    """Writes `model`, packed as `recipe` says, into the new folder `out`, and returns the plan.

    Args:
        model: a Hugging Face id or folder; a folder of `train`; or a Megatron distributed checkpoint.
        recipe: left out, the one that a training checkpoint was trained under.
        config: for a checkpoint that `train` did not write, the model's Hugging Face id, folder or config.
        device: where to quantize. The bytes are the same everywhere.
        track: wraps the loop over the work, to show progress.
    """
    loaded = None if recipe is None else load_recipe(recipe)
    require_unused(Path(out))
    chosen_device = _device(device)
    located = locate(os.fspath(model), None if config is None else os.fspath(config))
    plan, shapes = _plan(located, loaded), located.shapes
    files = describing_files(plan, shapes)
    source: Source = (
        MegatronSource(located.training_checkpoint, shapes, located.origin_weights())
        if located.training_checkpoint
        else HuggingFaceSource(located.weights_folder(), shapes)
    )
    cautions = [*source.omissions(), *_cautions(plan, shapes)]
    files = with_model_card(read_companions(located.origin(), cautions.append), located, plan) | files
    for caution in dict.fromkeys(cautions):
        warnings.warn(caution, ExportWarning, stacklevel=2)

    others = (_Job((name,), None, shapes.family.type_of(name)) for name in source.other_names())
    jobs = [*_jobs(plan, shapes), *others]
    with closing(CheckpointWriter(Path(out))) as writer:
        shard: dict[str, Tensor] = {}
        size = 0
        for index in track(range(len(jobs))):
            for name, tensor in _convert(jobs[index], source, chosen_device):
                shard[name], size = tensor, size + tensor.nbytes
            if size >= shard_bytes or index == len(jobs) - 1:
                writer.add_shard(shard)
                shard, size = {}, 0
        writer.commit(files)
    return plan


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in present:
        raise InputError(f"There is no device '{name}' here. Choose from: auto, {', '.join(present)}.")
    return torch.device(name)


def _plan(located: Located, recipe: Recipe | None) -> PrecisionPlan:
    checkpoint = located.training_checkpoint
    record = read_record(checkpoint) if checkpoint else None
    if recipe is None:
        if record is None:
            raise InputError(f"{located.model} does not say which recipe trained it. Name one with --recipe.")
        recipe = record.recipe
    plan = plan_model(recipe, located.shapes)
    if checkpoint and record and plan.recipe.precisions:  # `bf16` asks for the master weights as they are
        try:
            refuse_other_recipe(checkpoint, plan)
        except InputError:
            warnings.warn(
                f"{checkpoint} was trained under '{record.recipe.name}', and '{recipe.name}' computes "
                "something else, so the export is not the policy that was trained.",
                ExportWarning,
                stacklevel=3,
            )
    return plan


def _cautions(plan: PrecisionPlan, shapes: ModelShapes) -> Iterator[str]:
    if any(linear.routed and linear.bias for linear in shapes.linears):
        yield "The experts have biases. They are exported, but the engines' NVFP4 experts take none."
    if problem := unshared_outer_scale(plan, shapes):
        yield problem
    for linear, precision in quantized_linears(plan, shapes):
        if precision.format == "nvfp4":
            yield from _nvfp4_cautions(linear, precision)


def _nvfp4_cautions(linear: Linear, precision: Precision) -> Iterator[str]:
    if precision.activations == "per_tensor":
        yield STATIC_SCALE_WARNING
    if precision.activations == "per_token" and not linear.routed:
        yield f"Engines have per-token scales for routed experts only; {linear.module} gets a fixed one."
    if linear.module == "routed_experts.fc2":
        for side, width in (("input", linear.rows), ("inner", linear.columns)):
            if width % _KERNEL_ALIGNMENT[side]:
                yield (
                    f"The experts' {side} width {width} is not a multiple of {_KERNEL_ALIGNMENT[side]}, "
                    "which FlashInfer's TRT-LLM kernels need. An engine will pad it or refuse it."
                )


def _jobs(plan: PrecisionPlan, shapes: ModelShapes) -> Iterator[_Job]:
    groups = scale_groups(plan, shapes)
    packed = {name: _Job(tuple(group.shapes), group.format) for group in groups for name in group.shapes}
    stacks = {} if packed else plain_stacks(shapes)
    stacked = {name for names in stacks.values() for name in names}
    yield from (_Job(tuple(names), stack=(stack, shapes.experts)) for stack, names in stacks.items())
    for job in dict.fromkeys(packed.get(name, _Job((name,))) for name, _ in model_tensors(shapes)):
        for expert in range(shapes.experts if EXPERT in job.names[0] else 1):
            names = [name.replace(EXPERT, str(expert)) for name in job.names]
            if names[0] not in stacked:
                yield _Job(tuple(names), job.format, shapes.family.type_of(names[0]))


def _convert(job: _Job, source: Source, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    if job.stack:
        name, experts = job.stack
        yield name, torch.cat([source.read(part) for part in job.names]).unflatten(0, (experts, -1))
        return
    if job.format is None:
        tensor = source.read(job.names[0]).contiguous()
        if job.dtype == "float32" or (job.dtype and tensor.dtype == torch.float32):
            tensor = tensor.to(getattr(torch, job.dtype))
        yield job.names[0], tensor
        return
    parts = [source.read(name).to(device) for name in job.names]
    packed = pack([torch.cat(parts) if len(parts) > 1 else parts[0]], job.format)
    for field, (whole,) in packed.items():
        pieces = whole.split([len(part) for part in parts]) if whole.ndim else [whole] * len(parts)
        for name, piece in zip(job.names, pieces, strict=True):
            yield field_name(name, field), piece.to("cpu", copy=True)
