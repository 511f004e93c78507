"""Reads one tensor at a time: from a checkpoint, or at random for a small bare config."""

import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import has_weights, model_folder
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes
from megatron_nvfp4.models.weight_names import WeightNames
from megatron_nvfp4.packing.modelopt import model_tensors
from megatron_nvfp4.study.probe.request import ProbeWarning

MAX_RANDOM_PARAMETERS = 100_000_000

# From a tensor's name in a Hugging Face checkpoint.
type Reader = Callable[[str], Tensor]


def weights_folder(model: str, shapes: ModelShapes) -> Path | None:
    """Downloads the weights if need be. None stands for random ones."""
    folder = model_folder(model)
    if has_weights(folder):
        return folder
    if not Path(model).expanduser().is_file() or shapes.parameters > MAX_RANDOM_PARAMETERS:
        raise InputError(
            f"{model} has no weights in safetensors format. Give a Hugging Face id, or a folder with "
            "model.safetensors or its index."
        )
    message = f"{model} has no weights, so they are random: the figures describe no trained model."
    warnings.warn(message, ProbeWarning, stacklevel=2)
    return None


def random_reader(shapes: ModelShapes, deviation: float) -> Reader:
    sizes = {
        template.replace(EXPERT, str(expert)): shape
        for template, shape in model_tensors(shapes)
        for expert in range(shapes.experts if EXPERT in template else 1)
    }

    gains = {name for weight in WeightNames(shapes) if weight.zero_centered is False for name in weight.parts}

    def read(name: str) -> Tensor:
        if len(sizes[name]) == 1:
            return torch.full(sizes[name], float(name in gains))
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.randn(sizes[name], generator=generator) * deviation

    return read
