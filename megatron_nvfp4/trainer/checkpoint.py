"""Saves and loads Megatron's distributed checkpoints, which hold BF16 weights under any recipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase
from megatron.core.dist_checkpointing.serialization import load_tensors_metadata
from torch.distributed.checkpoint import CheckpointException

from megatron_nvfp4.checkpoints.digests import digests_of, verify_digests, write_digests
from megatron_nvfp4.errors import Damaged, RunError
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
    if optimizer is not None:
        _complete_state(optimizer)
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=_metadata())
    state |= {"iteration": iteration, "checkpoint_version": 3.0}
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
    on_every_rank(lambda: _load(folder, model, optimizer))


def _record_digests(folder: Path) -> None:
    def digest_own_share() -> dict[str, str]:
        try:
            return digests_of(paths[dist.get_rank() :: dist.get_world_size()])
        except OSError as error:
            raise RunError(str(error)) from None

    paths = gather_from_all(sorted(folder.iterdir()))[0]
    digests = {name: digest for share in on_every_rank(digest_own_share) for name, digest in share.items()}
    on_first_rank(lambda: write_digests(folder, digests))


def _load(folder: Path, model: Model, optimizer: Any) -> None:
    try:
        stored = load_tensors_metadata(str(folder))
        metadata = _metadata() | {
            "non_homogeneous_layers": any(key.startswith("decoder.layers.0.") for key in stored),
            "singleton_local_shards": any(".experts.0." in key for key in stored),
        }
        state = _model_state(model, metadata)
        for chunk in state.values():
            # These hold nothing under block scaling, and differ between TE's modules and Megatron's.
            for key in [key for key in chunk if "_extra_state" in key]:
                del chunk[key]
        _follow_local_spec_keys(state, stored)
        if optimizer is not None:
            _complete_state(optimizer)
            loading = metadata | {"checkpoint_version": 3.0}
            template = optimizer.sharded_state_dict(state, is_loading=True, metadata=loading)
            state["optimizer_shards"] = {
                id(shard): shard for shard in nested_values(template) if _is_shard(shard)
            }
        with _unwrapped_failures():
            loaded = dist_checkpointing.load(state, str(folder))
    except (MemoryError, torch.OutOfMemoryError, dist.DistError):
        raise
    except Exception as error:  # a damaged pickle or archive raises nearly anything
        cause = f"{type(error).__name__}: {error}".rstrip(": ")
        raise Damaged(f"{folder} is damaged, or is not a checkpoint of this model ({cause}).") from None
    for key, chunk in _named_chunks(model).items():
        chunk.load_state_dict(loaded[key], strict=False)
    if optimizer is not None:
        optimizer.load_state_dict(_filled(template, loaded))
        _complete_state(optimizer)


@contextmanager
def _unwrapped_failures() -> Iterator[None]:
    """PyTorch wraps whatever went wrong on any rank, Ctrl-C included, in a class that is no `Exception`."""
    try:
        yield
    except CheckpointException as wrapper:
        raise next(iter(wrapper.failures.values()))[0] from None


def _complete_state(optimizer: Any) -> None:
    """Fills the gaps in Megatron's handling of SGD, and of PyTorch's Adam, its fallback where TE is absent.

    It fails on state that no step has made yet, and loads one step counter that all parameters share.
    """
    for link in optimizer.chained_optimizers:
        link.init_state_fn = link.init_state_fn or (lambda *_: None)
        if isinstance(link.optimizer, torch.optim.Adam):
            for parameter in (
                parameter for group in link.optimizer.param_groups for parameter in group["params"]
            ):
                state = link.optimizer.state[parameter]
                state["step"] = state.get("step", torch.zeros(())).clone()
                if "exp_avg" not in state:
                    state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))


def _is_shard(value: Any) -> bool:
    return isinstance(value, ShardedBase | LocalNonpersistentObject)


def _filled(template: Any, loaded: dict[str, Any]) -> Any:
    """The optimizer's state in this run's parameter groups.

    Megatron would look for the stored groups, which differ with the rate and with expert parallelism.
    """
    state = dict_list_map_outplace(
        lambda value: loaded["optimizer_shards"][id(value)] if _is_shard(value) else value, template
    )
    # PyTorch's Adam counts its steps in each parameter's state; TE's and the distributed one, in the groups.
    stored = list(_inner_states(loaded["optimizer"]))
    in_state = [part["state"]["common_step"] for part in stored if "common_step" in part.get("state", ())]
    in_groups = [group["step"] for part in stored for group in part["param_groups"] if "step" in group]
    for part in _inner_states(state):
        if in_state:
            part["state"]["common_step"] = in_state[0]
        for group in part["param_groups"] if in_groups else ():
            group["step"] = max(in_groups)
    return state


def _inner_states(state: Any) -> Iterator[dict[str, Any]]:
    """One for each optimizer of a chain."""
    if "optimizer" in state:
        yield state["optimizer"]
    else:
        for link in state.values():
            yield from _inner_states(link)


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
