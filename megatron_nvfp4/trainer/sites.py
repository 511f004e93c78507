"""Finds the linears of a built Megatron model and names them as recipes do.

Megatron's module paths count layers within one pipeline chunk; only `layer_number` is global.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import MEGATRON_PATHS
from megatron_nvfp4.trainer.ranks import gather_from_all

Model = nn.Module | Sequence[nn.Module]

_MODULE_PATHS = {
    re.escape(path).replace(r"\.experts\.", r"\.experts\.(local_experts\.\d+\.)?"): module
    for module, path in MEGATRON_PATHS.items()
} | {r"self_attention\.linear_(q|kv|qkv)(_down|_up)?_proj": "attention.qkv"}
_PATTERNS = [(re.compile(rf"(.+\.)?{path}"), module) for path, module in _MODULE_PATHS.items()]


@dataclass(frozen=True, order=True)
class Position:
    """A place in Megatron's own stack, global and zero-based. MTP layers count apart."""

    mtp: bool
    index: int

    def __str__(self) -> str:
        return f"{'MTP layer' if self.mtp else 'layer'} {self.index}"


@dataclass(frozen=True)
class BuiltLinear:
    position: Position
    module: str
    linear: Any


def chunks_of(model: Model) -> list[nn.Module]:
    return list(model) if isinstance(model, Sequence | nn.ModuleList) else [model]


def language_models(model: Model) -> list[Any]:
    """The `GPTModel` or `HybridModel` in each chunk, under whatever wraps it."""
    found = [
        module
        for chunk in chunks_of(model)
        if isinstance(chunk, nn.Module)
        for module in chunk.modules()
        if isinstance(module, LanguageModule) and hasattr(module, "decoder")
    ]
    if not found:
        raise InputError(
            f"A {type(model).__name__} holds no Megatron-Core GPTModel or HybridModel; "
            "pass the built model, or the list of its chunks."
        )
    return found


def layers_of(model: Model) -> Iterator[tuple[Position, nn.Module]]:
    for chunk in language_models(model):
        for layer in chunk.decoder.layers:
            yield Position(False, layer.layer_number - 1), layer
        for layer in getattr(getattr(chunk, "mtp", None), "layers", ()):
            yield Position(True, layer.layer_number - 1), layer


def find_sites(model: Model) -> list[BuiltLinear]:
    sites = []
    for position, layer in layers_of(model):
        for path, child in layer.named_modules():
            if path.endswith("mlp.experts") and hasattr(child, "weight1"):
                raise InputError(
                    f"The experts of {position} are Megatron's legacy GroupedMLP, which has no linears to "
                    "quantize. Remove --moe-use-legacy-grouped-gemm; without TransformerEngine, remove "
                    "--moe-grouped-gemm too."
                )
            if (module := module_at(path)) and any(True for _ in child.parameters()):
                sites.append(BuiltLinear(position, module, child))
    return sites


def module_at(path: str) -> str | None:
    """The recipe's name for the module at `path` within a layer."""
    return next((module for pattern, module in _PATTERNS if pattern.fullmatch(path)), None)


def gather_from_stages[T](model: Model, local: T) -> list[T]:
    """`local` from every pipeline stage. All ranks must call this together."""
    group = language_models(model)[0].pg_collection.pp
    return [local] if group is None else gather_from_all(local, group)


def weights_of(linear: nn.Module) -> list[nn.Parameter]:
    """One matrix, or one for each local expert."""
    if hasattr(linear, "num_gemms"):
        return [getattr(linear, f"weight{index}") for index in range(linear.num_gemms)]  # type: ignore[arg-type]
    return [linear.weight]  # type: ignore[list-item]


def split_of(linear: nn.Module) -> tuple[int, dist.ProcessGroup] | None:
    """The weight dimension that tensor parallelism splits, and over which ranks."""
    group = getattr(linear, "_tp_group", None) or getattr(linear, "tp_group", None)
    if group is None or group.size() == 1:
        return None
    # The class comes first: older Megatrons mark no uninitialised weight, and TE's experts wrongly.
    for dim, kind in enumerate(("ColumnParallel", "RowParallel")):
        if any(kind in base.__name__ for base in type(linear).__mro__):
            return dim, group
    weight: Any = weights_of(linear)[0]
    return (weight.partition_dim, group) if getattr(weight, "tensor_model_parallel", False) else None


def configs_of(model: Model) -> list[Any]:
    """Every `TransformerConfig` in use: shared experts, MTP and hybrid layers hold their own copies."""
    found = (getattr(module, "config", None) for chunk in chunks_of(model) for module in chunk.modules())
    return list({id(config): config for config in found if isinstance(config, TransformerConfig)}.values())


def finish_parameter_gather(model: Model) -> None:
    """With overlapped gathering, other ranks' parts of a parameter arrive only in the next forward."""
    chunk: Any
    for chunk in chunks_of(model):
        if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            chunk.start_param_sync(force_sync=True)
        elif any(
            "_make_forward_pre_hook" in getattr(hook, "__qualname__", "")
            for hook in chunk._forward_pre_hooks.values()
        ):
            raise InputError(
                "This model's parameter gather is overlapped, so its weights are stale until DDP finishes "
                "it. Pass the DDP-wrapped chunks."
            )
