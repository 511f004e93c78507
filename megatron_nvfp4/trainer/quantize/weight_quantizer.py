"""Quantizes one linear's weights, and decides when the result may be reused."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.numerics import QuantizedTensor
from megatron_nvfp4.numerics.quantizer import AmaxReducer, quantize_experts
from megatron_nvfp4.trainer.sites import Model, chunks_of, split_of, weights_of

# Set on a linear only inside `fixed_weights`.
_CACHE = "_nvfp4_packed_weights"


def packed_weights(linear: nn.Module, numerics: LinearNumerics) -> QuantizedTensor | None:
    """This rank's shards as a stack. Tensor-parallel ranks share the amax, so they must call together."""
    if numerics.weights is None:
        return None
    cache = getattr(linear, _CACHE, {})
    if numerics.weights not in cache:
        split = split_of(linear)
        reducer = None if split is None else amax_over(split[1])
        cache[numerics.weights] = quantize_experts(weights_of(linear), numerics.weights, reducer)
    return cache[numerics.weights]


@contextmanager
def fixed_weights(model: Model) -> Iterator[None]:
    """Promises that no weight changes inside the block, so each is quantized at most once there.

    Everywhere else weights are quantized on every use: Megatron's optimizer writes through
    `.data`, so a tensor's version cannot tell a stale copy from a current one.
    """
    modules = [module for chunk in chunks_of(model) for module in chunk.modules()]
    opened = [module for module in modules if module._parameters and not hasattr(module, _CACHE)]
    for module in opened:
        setattr(module, _CACHE, {})
    try:
        yield
    finally:
        for module in opened:
            delattr(module, _CACHE)


def scope_cache(linear: nn.Module) -> dict | None:
    """Where a linear may keep quantized weights. None outside `fixed_weights`."""
    return getattr(linear, _CACHE, None)


def amax_over(group: dist.ProcessGroup) -> AmaxReducer:
    return partial(_all_reduce_amax, group=group)


def _all_reduce_amax(amax: Tensor, group: dist.ProcessGroup) -> Tensor:
    # Magnitudes order like their bits, and there NaN is the largest; a float maximum may drop it.
    bits = amax.abs().view(torch.int32)
    dist.all_reduce(bits, op=dist.ReduceOp.MAX, group=group)
    return bits.view(torch.float32)
