"""Makes Megatron's routers choose the experts that the sampler chose, and weigh them as usual."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from torch import Tensor

from megatron_nvfp4.trainer.sequences import SequenceLayout
from megatron_nvfp4.trainer.sites import Model, layers_of


def arranged_routes(routes: Sequence[np.ndarray], layout: SequenceLayout) -> Tensor:
    """[length, rows, layers, top k], from each sample's [tokens, layers, top k]."""
    joined = torch.from_numpy(np.concatenate(routes))
    return layout.arrange(joined, torch.arange(joined.shape[2])).transpose(0, 1)


@contextmanager
def replayed(chunk: Model, routes: Tensor | None) -> Iterator[None]:
    """Around one microbatch's forward. Megatron queues the routes for a recomputation in its backward."""
    if routes is None:
        yield
        return
    replays = _replays(chunk)
    shares = routes.chunk(parallel_state.get_tensor_model_parallel_world_size())
    share = shares[parallel_state.get_tensor_model_parallel_rank()].flatten(0, 1)
    for layer, replay in replays.items():
        replay.set_target_indices(share[:, layer].long())
        replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    yield
    for replay in replays.values():
        replay.set_router_replay_action(RouterReplayAction.REPLAY_BACKWARD)


def forget_routes(model: Model) -> None:
    for replay in _replays(model).values():
        replay.clear_indices()
        replay.clear_router_replay_action()


def _replays(model: Model) -> dict[int, RouterReplay]:
    routers: dict[int, Any] = {
        position.index: getattr(layer.mlp, "router", None) for position, layer in layers_of(model)
    }
    return {index: router.router_replay for index, router in routers.items() if router is not None}
