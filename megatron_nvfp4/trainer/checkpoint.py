"""Saves and loads Megatron's distributed checkpoints, which hold BF16 weights under any recipe."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.serialization import load_tensors_metadata
from torch.distributed.checkpoint import CheckpointException

from megatron_nvfp4.checkpoints.digests import digests_of, verify_digests, write_digests
from megatron_nvfp4.errors import Damaged, RunError
from megatron_nvfp4.trainer import optimizer_state
from megatron_nvfp4.trainer.checkpoint_shards import Companion, Share
from megatron_nvfp4.trainer.ranks import gather_from_all, on_every_rank, on_first_rank
from megatron_nvfp4.trainer.sites import Model, finish_parameter_gather, language_models

_METADATA = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "distrib_optim_fully_reshardable_mem_efficient": False,
    "singleton_local_shards": False,
    "chained_optim_avoid_prefix": True,
}


def save_state(folder: Path, model: Model, optimizer: Any = None, iteration: int = 0) -> None:
    """Into an existing, empty folder. All ranks must call this together."""
    finish_parameter_gather(model)
    # Megatron stacks equal layers into one tensor, which a frozen layer's missing optimizer state would leave
    # with holes.
    frozen = any(
        not parameter.requires_grad for chunk in language_models(model) for parameter in chunk.parameters()
    )
    state = _model_state(model, _metadata() | {"non_homogeneous_layers": frozen and optimizer is not None})
    shards = _take_share(model, state, _companions(optimizer)).shards
    state |= {"shards": shards, "iteration": iteration, "checkpoint_version": 3.0}
    if optimizer is not None:
        state["optimizer"] = optimizer_state.common_state(optimizer)
    try:
        with _unwrapped_failures():
            dist_checkpointing.save(state, str(folder), content_metadata=dict(_METADATA))
        _record_digests(folder)
    except (OSError, RuntimeError) as error:  # PyTorch's archive writer reports a full disk as the latter
        raise RunError(
            f"Cannot write the checkpoint {folder}: {error}\nFree some space, then resume."
        ) from None


def load_state(folder: Path, model: Model, optimizer: Any = None) -> None:
    """From any parallel layout. The weights alone also load from a checkpoint that Megatron wrote itself."""
    on_every_rank(lambda: verify_digests(folder, dist.get_rank(), dist.get_world_size()))
    shares: list[Share] = []
    on_every_rank(lambda: shares.append(_load_share(folder, model, optimizer)))
    shares[0].pass_on()
    if optimizer is not None:
        optimizer_state.refresh_float32_masters(optimizer)


def _record_digests(folder: Path) -> None:
    def digest_own_share() -> dict[str, str]:
        try:
            return digests_of(paths[dist.get_rank() :: dist.get_world_size()])
        except OSError as error:
            raise RunError(str(error)) from None

    paths = gather_from_all(sorted(folder.iterdir()))[0]
    digests = {name: digest for share in on_every_rank(digest_own_share) for name, digest in share.items()}
    on_first_rank(lambda: write_digests(folder, digests))


def _load_share(folder: Path, model: Model, optimizer: Any) -> Share:
    try:
        stored = load_tensors_metadata(str(folder))
        metadata = _metadata() | {
            "non_homogeneous_layers": any(key.startswith("decoder.layers.0.") for key in stored),
            "singleton_local_shards": any(".experts.0." in key for key in stored),
        }
        state = _model_state(model, metadata)
        _follow_local_spec_keys(state, stored)
        share = _take_share(model, state, _companions(optimizer, stored))
        with _unwrapped_failures():
            # That check would gather all ranks' lists, and wait for a rank that has failed.
            loaded = dist_checkpointing.load(
                {"shards": share.shards}, str(folder), validate_access_integrity=False
            )
        if optimizer is not None:
            optimizer_state.restore_steps(optimizer, loaded["optimizer"])
    except (MemoryError, torch.OutOfMemoryError, dist.DistError):
        raise
    except Exception as error:  # a damaged pickle or archive raises nearly anything
        cause = f"{type(error).__name__}: {error}".rstrip(": ")
        raise Damaged(f"{folder} is damaged, or is not a checkpoint of this model ({cause}).") from None
    return share


def _companions(optimizer: Any, stored: Collection[str] = ()) -> dict[int, list[Companion]]:
    if optimizer is None:
        return {}
    names = optimizer_state.MASTER_NAMES
    found = (name for name in names for key in stored if key.startswith(optimizer_state.key_prefix(name)))
    return optimizer_state.companions_by_weight(optimizer, next(found, None))


def _take_share(model: Model, state: dict[str, Any], companions: dict[int, list[Companion]]) -> Share:
    """Takes the weights out of `state`. That leaves the modules' extra states, which no load needs: they hold
    nothing under block scaling, and differ between TE's modules and Megatron's."""
    share = Share()
    held = (tensor for chunk in language_models(model) for tensor in (*chunk.parameters(), *chunk.buffers()))
    live = {tensor.untyped_storage().data_ptr() for tensor in held}  # a view of one takes a load too
    for chunk in state.values():
        for name in [name for name in chunk if "_extra_state" not in name]:
            entry = chunk.pop(name)
            if entry.data.untyped_storage().data_ptr() not in live:
                raise NotImplementedError(f"The state dict holds a copy of {name}, which a load would miss.")
            share.add(entry, [Companion("", entry.data), *companions.pop(id(entry.data), ())])
    if companions:
        raise NotImplementedError(f"{len(companions)} trained weights are not in the model's state dict.")
    return share


@contextmanager
def _unwrapped_failures() -> Iterator[None]:
    """PyTorch wraps whatever went wrong on any rank, Ctrl-C included, in a class that is no `Exception`."""
    try:
        yield
    except CheckpointException as wrapper:
        raise next(iter(wrapper.failures.values()))[0] from None


def _metadata() -> dict[str, Any]:
    return _METADATA | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}


def _named_chunks(model: Model) -> dict[str, Any]:
    chunks = language_models(model)
    return (
        {"model": chunks[0]}
        if len(chunks) == 1
        else {f"model{index}": chunk for index, chunk in enumerate(chunks)}
    )


def _model_state(model: Model, metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: chunk.sharded_state_dict(metadata=metadata) for key, chunk in _named_chunks(model).items()}


def _follow_local_spec_keys(state: dict[str, Any], stored: dict[str, Any]) -> None:
    """Megatron's local spec stores an MoE layer's second norm under the name that it has in a dense layer."""
    for tensor in nested_values(state):
        other = tensor.key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        if tensor.key not in stored and other in stored:
            tensor.key = other
