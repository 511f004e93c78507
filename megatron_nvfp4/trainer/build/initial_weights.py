"""Fills a Megatron model from a Hugging Face checkpoint, or at random. Each rank reads only its part."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes
from megatron_nvfp4.models.weight_names import Weight, WeightNames
from megatron_nvfp4.trainer.shards import local_shards
from megatron_nvfp4.trainer.sites import Model, language_models

# Gives the canonical tensor of a weight, or of one of its experts.
WeightSource = Callable[[Weight, int | None], Tensor]


@torch.no_grad()
def fill_weights(model: Model, shapes: ModelShapes, source: WeightSource) -> None:
    names = WeightNames(shapes)
    for shard in local_shards(model, shapes):
        weight = names[shard.weight]
        for index, expert in enumerate(shard.weight.experts or [None]):
            canonical = source(weight, expert)
            if weight.padded:
                rows = language_models(model)[0].vocab_size
                canonical = pad(canonical, (0, 0, 0, rows - len(canonical)))
            shard.assign(index, canonical)


def random_weights(seed: int, std: float, device: torch.device) -> WeightSource:
    """Seeded by name, so that every parallel layout starts from the same model."""

    def source(weight: Weight, expert: int | None) -> Tensor:
        if len(weight.shape) == 1:
            return torch.full(weight.shape, float(weight.zero_centered is False), device=device)
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {weight.id} {expert}".encode()))
        return torch.randn(weight.shape, generator=generator, device=device) * std

    return source


def stored_weights(checkpoint: HuggingFaceSource) -> WeightSource:
    return lambda weight, expert: torch.cat(
        [checkpoint.read(name.replace(EXPERT, str(expert))) for name in weight.parts]
    )
