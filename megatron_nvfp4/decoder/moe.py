"""The second half of a layer: a dense MLP, or routed experts and a shared one."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_nvfp4.numerics.bitwise import dense

type Projection = Callable[[Tensor], Tensor]


def mlp(x: Tensor, gate_and_up: Projection, down: Projection) -> Tensor:
    return down(dense.swiglu(gate_and_up(x)))


def shared_expert(x: Tensor, gate_and_up: Projection, down: Projection, gate: Tensor | None) -> Tensor:
    out = mlp(x, gate_and_up, down)
    return out if gate is None else out * dense.sigmoid(dense.linear(x, gate))


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Not rounded to BF16, where ties would be common."""
    return dense.linear(x, weight, dtype=torch.float32)
