"""The rotary embedding, with the roundings of transformers' and Megatron's unfused one."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.numerics.bitwise import operators


@dataclass(frozen=True)
class Rotary:
    """Turns the first `width` columns of a head."""

    base: float
    width: int
    stretch: float = 1.0
    """The context is this many times as long as the one that the base was chosen for."""
    ramp: tuple[float, float] | None = None
    """YaRN's: pairs before the first keep their speed, and those after the second are slowed in full."""
    magnitude: float = 1.0
    interleaved: bool = False
    """Whether a pair is two neighbours, or lies in the two halves."""

    def speeds(self) -> Tensor:
        """Float32, as the models were trained with. Float64 hides the last bit, in which libraries differ."""
        pairs = torch.arange(self.width // 2, dtype=torch.float64, device="cpu")
        low, high = self.ramp or (-2, -1)
        slowed = ((pairs - low) / (high - low or 0.001)).clamp(0, 1)
        return (self.base ** (2 * pairs / -self.width) * (1 - slowed + slowed / self.stretch)).float()

    def table(self, positions: int, device: torch.device) -> Tensor:
        """BF16 [at least `positions`, width]: a position's cosines, then its sines."""
        return _table(self, 1 << (positions - 1).bit_length(), device)


def yarn_ramp(
    base: float, width: int, length: int, fast_turns: float, slow_turns: float, whole: bool
) -> tuple[float, float]:
    """The pairs that make so many turns within the original context's `length`."""
    low, high = (
        width * math.log(length / (2 * math.pi * turns)) / (2 * math.log(base))
        for turns in (fast_turns, slow_turns)
    )
    return max(math.floor(low) if whole else low, 0), min(math.ceil(high) if whole else high, width - 1)


def yarn_magnitude(stretch: float, weight: float = 1.0) -> float:
    return 0.1 * weight * math.log(max(stretch, 1)) + 1


def rotate(
    query: Tensor, key: Tensor, table: Tensor, positions: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Both are BF16 [tokens, heads, width], and `positions` lie within the table."""
    return _Rotation.apply(query, key, table, positions, interleaved)


@cache
def _table(rotary: Rotary, positions: int, device: torch.device) -> Tensor:
    angles = (torch.arange(positions, dtype=torch.float32, device="cpu")[:, None] * rotary.speeds()).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.magnitude).bfloat16().to(device)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, *angles: Any) -> tuple[Tensor, Tensor]:
        ctx.angles = table, positions, interleaved = angles
        return operators.rotate(query, key, None, None, 0.0, False, table, positions, interleaved, False)

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, ...]:
        table, positions, interleaved = ctx.angles
        grads = operators.rotate(query, key, None, None, 0.0, False, table, positions, interleaved, True)
        return *grads, None, None, None
