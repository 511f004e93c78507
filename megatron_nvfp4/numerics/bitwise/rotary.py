"""The rotary embedding, with the roundings of transformers' and Megatron's unfused one."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.numerics.bitwise import operators


def rotary_table(base: float, width: int, positions: int, device: torch.device) -> Tensor:
    """BF16 [at least `positions`, width]: a position's cosines, then its sines."""
    return _table(float(base), width, 1 << (positions - 1).bit_length(), device)


def rotate(x: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    """`x` is BF16 [tokens, heads, width], and `positions` lie within the table."""
    return _Rotation.apply(x, table, positions)


@cache
def _table(base: float, width: int, positions: int, device: torch.device) -> Tensor:
    # Float32 angles, as the models were trained with. pow and cos differ between libraries in their
    # last bit, which float64 leaves far below the next rounding.
    speeds = (base ** (torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / -width)).float()
    angles = (torch.arange(positions, dtype=torch.float32, device="cpu")[:, None] * speeds).double()
    return torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16().to(device)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, positions: Tensor) -> Tensor:
        ctx.angles = table, positions
        return operators.rotate(x, table, positions, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        table, positions = ctx.angles
        return operators.rotate(grad, table, positions, True), None, None
