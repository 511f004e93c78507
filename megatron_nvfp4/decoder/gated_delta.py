"""The linear attention of Qwen3-Next and Qwen3.5, between its first projections and its gated norm."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_nvfp4.decoder.attention import Batch
from megatron_nvfp4.numerics.bitwise.gated_delta import convolve, delta_rule


class DeltaWeights(NamedTuple):
    """Those of the heads that this rank computes."""

    taps: Tensor
    """[channels, 1, taps], for all queries, then all keys, then all values."""
    log_rate: Tensor
    bias: Tensor


@dataclass(frozen=True)
class DeltaHeads:
    key_width: int
    value_width: int
    sharing: int
    """So many value heads share a query and a key."""
    by_key_head: bool = False
    """Whether a sampler's projections give all that belongs to one key head, then all of the next."""

    def by_kind(self, inputs: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """From a sampler's two projections: the convolution's input, the norm's gate, and the rule's two."""
        if self.by_key_head:
            widths = (self.key_width,) * 2 + (self.sharing * self.value_width,) * 2
            inputs = inputs.index_select(1, _order(widths, inputs.shape[1], inputs.device))
            gates = gates.index_select(1, _order((self.sharing,) * 2, gates.shape[1], gates.device))
        write, forget = gates.chunk(2, 1)
        x, gate = inputs.tensor_split([-write.shape[1] * self.value_width], 1)
        return x, _by_head(gate, self.value_width), write, forget


def gated_delta(
    x: Tensor, write: Tensor, forget: Tensor, weights: DeltaWeights, heads: DeltaHeads,
    batch: Batch, layer: int,
) -> Tensor:  # fmt: skip
    """[rows, value heads, width], from [rows, channels] and two gates of [rows, value heads].

    It has no gradient. The trainer takes that from the kernels that Megatron has chosen.
    """
    (channels, _, size), count = weights.taps.shape, write.shape[1]
    shapes = (channels, size - 1), (count, heads.value_width, heads.key_width)
    states = None if batch.states is None else batch.states(layer, *shapes)
    keys = count // heads.sharing * heads.key_width
    x = convolve(x, weights.taps[:, 0], batch.sequences, states)
    widths = heads.key_width, heads.key_width, heads.value_width
    query, key, value = map(_by_head, x.tensor_split([keys, 2 * keys], 1), widths)
    return delta_rule(
        query, key, value, write, forget, weights.log_rate, weights.bias, batch.sequences, states
    )


def _by_head(x: Tensor, width: int) -> Tensor:
    """`unflatten` would give a single row another stride, for which a GPU's kernels would compile again."""
    return x.unfold(1, width, width)


@cache
def _order(widths: tuple[int, ...], columns: int, device: torch.device) -> Tensor:
    kinds = torch.arange(columns, device="cpu").view(-1, sum(widths)).split(widths, 1)
    return torch.cat([kind.flatten() for kind in kinds]).to(device)
