"""A Megatron model with random weights that leaves room on its GPU for a server."""

import math

import torch

from benchmarks.sync_setup import unfilled_model
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.trainer.ranks import free_memory
from megatron_nvfp4.trainer.shards import local_shards


@torch.no_grad()
def lean_model(config, distinct_layers=2):
    """Its layers take turns with a few layers' experts. Packing reads as many bytes as with all of them.

    Embeddings are large and output projections small, or all tokens would soon choose the same experts.
    """
    chunks, first = unfilled_model(config, Parallelism()), {}
    torch.manual_seed(0)
    for shard in local_shards(chunks, describe_model(config)):
        role, layer = shard.weight.role, shard.weight.layer
        key = role, layer % distinct_layers if shard.weight.experts else layer
        for tensor, source in zip(shard.tensors, first.setdefault(key, shard.tensors), strict=True):
            if tensor is not source:
                tensor.data = source.data
            elif tensor.ndim == 1:
                tensor.fill_(1)
            elif role == "attention.proj":
                tensor.normal_(std=0.02 / math.sqrt(2 * config["num_hidden_layers"]))
            else:
                tensor.normal_(std=1.0 if role == "embedding" else 0.02)
    free_memory()
    return chunks
