"""The state of Megatron's optimizers, weight by weight, as a checkpoint needs it."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor

from megatron_nvfp4.trainer.checkpoint_shards import Companion
from megatron_nvfp4.trainer.ranks import gather_from_all

# What Megatron calls a weight's float32 copy, with the distributed optimizer and without it.
MASTER_NAMES = ("param", "fp32_param")
_MOMENTS = ("exp_avg", "exp_avg_sq")


def companions_by_weight(optimizer: Any, stored_master: str | None = None) -> dict[int, list[Companion]]:
    """By the id of the model's parameter. Adam's moments are made here if no step has made them yet."""
    found = {}
    for link in _links(optimizer):
        distributed = isinstance(link, DistributedOptimizer)
        for weight, master, start in _masters(link):
            state, tensors = _stepping(link).state[master], {}
            # A float32 weight is its own master, which only the distributed optimizer stores again.
            if weight.dtype != torch.float32 or (distributed and stored_master is None):
                tensors[stored_master or MASTER_NAMES[not distributed]] = master
            for name in _MOMENTS if link.config.optimizer == "adam" else ():
                tensors[name] = state[name] = state[name] if name in state else torch.zeros_like(master)
            if isinstance(_stepping(link), torch.optim.Adam):
                state.setdefault("step", torch.zeros(()))
            found[id(weight)] = [Companion(key_prefix(name), held, start) for name, held in tensors.items()]
    return found


def key_prefix(name: str) -> str:
    return f"optimizer.state.{name}."


def common_state(optimizer: Any) -> dict[Any, Any]:
    """What no rank has a shard of, in Megatron's layout. All ranks must call this together."""
    counters = (holder.get("step", 0) for link in _links(optimizer) for holder in _step_holders(link))
    steps = max(gather_from_all(int(max(counters, default=0))))
    states: dict[int, dict[str, Any]] = {}
    for index, link in enumerate(optimizer.chained_optimizers):
        groups = [
            {name: value for name, value in group.items() if name != "params"} | {"step": steps}
            for group in (link.optimizer.param_groups if link.optimizer else [{}])
        ]
        states[index] = {"optimizer": {"param_groups": groups}}
        if isinstance(link, DistributedOptimizer):
            states[index]["param_state_sharding_type"] = "fully_reshardable"
    return states if len(states) > 1 else states[0]


def restore_steps(optimizer: Any, common: dict[Any, Any]) -> None:
    """The stored groups themselves are of no use: they differ with the rate and with expert parallelism."""
    stored = [link["optimizer"] for link in ([common] if "optimizer" in common else common.values())]
    counters = [group.get("step", 0) for link in stored for group in link["param_groups"]]
    counters += [link.get("state", {}).get("common_step", 0) for link in stored]
    steps = int(max(counters))
    for link in _links(optimizer):
        as_tensor = isinstance(_stepping(link), torch.optim.Adam)
        for holder in _step_holders(link):
            holder["step"] = torch.tensor(float(steps)) if as_tensor else steps


def refresh_float32_masters(optimizer: Any) -> None:
    """After a load. Offloading keeps a copy even of a float32 weight, and would write it back."""
    for link in _links(optimizer):
        for weight, master, start in _masters(link):
            if weight.dtype == torch.float32 and start is not None:
                master.detach().copy_(weight.detach().view(-1)[start : start + len(master)])


def _stepping(link: Any) -> Any:
    """The optimizer that holds the state."""
    offloaded = getattr(link.optimizer, "cpu_optimizers", None)
    return offloaded[0] if offloaded else link.optimizer


def _links(optimizer: Any) -> list[Any]:
    """A rank that trains nothing has a stub."""
    return [link for link in optimizer.chained_optimizers if link.optimizer is not None]


def _step_holders(link: Any) -> list[dict[str, Any]]:
    """PyTorch's Adam counts its steps in each parameter's state, and TransformerEngine's in the groups."""
    inner = _stepping(link)
    return list(inner.state.values()) if isinstance(inner, torch.optim.Adam) else inner.param_groups


def _masters(link: Any) -> Iterator[tuple[Tensor, Tensor, int | None]]:
    """Each weight, the float32 tensor that the optimizer updates for it, and where in it that begins."""
    if not isinstance(link, DistributedOptimizer):
        for weights, masters in zip(link.float16_groups, link.fp32_from_float16_groups, strict=True):
            yield from ((weight, master, None) for weight, master in zip(weights, masters, strict=True))
        yield from ((weight, weight, None) for weights in link.fp32_from_fp32_groups for weight in weights)
        return
    buckets = (bucket for buffer in link.gbuf_ranges for by_type in buffer.values() for bucket in by_type)
    for weight, ranges in (item for bucket in buckets for item in bucket["param_map"].items()):
        group, place = link.model_param_group_index_map[weight]
        master = link.optimizer.param_groups[group]["params"][place]
        on_host = getattr(link.optimizer, "param_to_inner_param", {})
        yield weight, on_host.get(master, master), ranges["param"].start
