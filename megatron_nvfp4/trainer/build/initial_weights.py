"""Fills a Megatron model from a Hugging Face checkpoint, or at random. Each rank reads only its part."""

import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.checkpoints.safetensors_files import list_tensors
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.architecture import Architecture
from megatron_nvfp4.models.weight_names import WeightId, WeightNames
from megatron_nvfp4.trainer.shards import Shard, local_shards
from megatron_nvfp4.trainer.sites import Model

# Gives the canonical tensor, of the shape asked for, of a weight or of one of its experts.
WeightSource = Callable[[WeightId, int | None, torch.Size], Tensor]


@torch.no_grad()
def fill_weights(model: Model, architecture: Architecture, source: WeightSource) -> None:
    for shard in local_shards(model):
        weight = shard.weight
        if weight.role == "head" and architecture.tied_embeddings:
            weight = WeightId("embedding")
        shape, padding = _canonical_shape(shard, architecture)
        for expert, parameter in zip(weight.experts or [None], shard.tensors, strict=True):
            canonical = source(weight, expert, shape)
            parameter.copy_(shard.cut(pad(canonical, (0, 0, 0, padding)) if padding else canonical))


def random_weights(seed: int, std: float, device: torch.device) -> WeightSource:
    """Seeded by name, so that every parallel layout starts from the same model."""

    def source(weight: WeightId, expert: int | None, shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(weight.role.endswith("norm")), device=device)
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {weight} {expert}".encode()))
        return torch.randn(shape, generator=generator, device=device) * std

    return source


class CheckpointWeights:
    """A folder of safetensors files. Opening it checks that every file is there and whole."""

    def __init__(self, folder: Path, names: WeightNames) -> None:
        self._folder, self._names = folder, names
        self._tensors = list_tensors(folder)

    def __call__(self, weight: WeightId, expert: int | None, shape: torch.Size) -> Tensor:
        stacked = [name for name in self._names.stacked(weight) if name in self._tensors]
        names = stacked or self._names.of(weight)
        tensor = torch.cat([self._read(name, expert) for name in names])
        if tensor.shape != shape:
            raise InputError(
                f"{self._folder}: {' + '.join(names)} has shape {tuple(tensor.shape)}, but config.json "
                f"implies {tuple(shape)}. Use the config that belongs to these weights."
            )
        return tensor

    def _read(self, template: str, expert: int | None) -> Tensor:
        name = template.format(expert=expert)
        if name not in self._tensors:
            raise InputError(f"{self._folder} has no tensor {name}. Check that the download is complete.")
        stored = self._tensors[name]
        if expert is not None and name == template:
            if len(stored.shape) != 3 or expert >= stored.shape[0]:
                raise InputError(
                    f"{self._folder}: {name} lacks expert {expert}. Use the config of these weights."
                )
            stored = stored[expert]
        tensor = stored.read()
        if not tensor.isfinite().all():
            raise InputError(f"{self._folder}: {name} holds NaN or Inf. Use an undamaged checkpoint.")
        return tensor


def _canonical_shape(shard: Shard, architecture: Architecture) -> tuple[torch.Size, int]:
    shape = list(shard.tensors[0].shape)
    if shard.dim is not None and shard.group is not None:
        shape[shard.dim] *= shard.group.size()
    padding = shape[0] - architecture.vocab_size if shard.weight.role in ("embedding", "head") else 0
    shape[0] -= padding
    return torch.Size(shape), padding
