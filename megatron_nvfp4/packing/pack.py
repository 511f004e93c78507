"""Turns matrices into the fields that store them. Export and sync both get their bytes here."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics.operators import matrix_amax
from megatron_nvfp4.numerics.quantizer import check_alike, quantize_experts
from megatron_nvfp4.packing.modelopt import INPUT_SCALE, outer_scale, stored_fields


def pack(matrices: Tensor | Sequence[Tensor], fmt: Format, amax: Tensor | None = None) -> dict[str, Tensor]:
    """Each of `stored_fields`, in its stored type, stacked over the equally shaped `matrices`.

    `amax` holds a float32 for each matrix. Give it where the matrices are shards of larger ones, whose
    largest magnitude decides the outer scale. A format without an outer scale ignores it.
    """
    packed = quantize_experts(list(matrices), fmt, amax=amax)
    values = {"weight": packed.codes, "weight_scale": packed.scales}
    if packed.amax is not None:
        values["weight_scale_2"] = outer_scale(packed.amax, fmt.ceiling)
        values["input_scale"] = torch.full_like(packed.amax, INPUT_SCALE)
    fields = stored_fields(tuple(matrices[0].shape), fmt)
    return {field: values[field].view(stored.dtype) for field, stored in fields.items()}


def pack_joined(pieces: list[Tensor], parts: int, fmt: Format) -> dict[str, Tensor]:
    """What `pack` gives if each run of `parts` pieces is joined along its rows, without copying them."""
    if parts == 1:
        return pack(pieces, fmt)
    matrices, heights, amax = len(pieces) // parts, [len(piece) for piece in pieces[:parts]], None
    if len(set(heights)) > 1:
        pieces = [rows for piece in pieces for rows in piece.split(math.gcd(*heights))]
    each = len(pieces) // matrices
    if fmt.has_outer_scale:
        check_alike(pieces)
        amax = matrix_amax(pieces).view(matrices, each).amax(1, keepdim=True).repeat(1, each).flatten()
    # The pieces of a matrix have equal scalars, so the first piece's serve.
    return {
        field: stack.view(matrices, -1, stack.shape[2]) if stack.ndim > 1 else _every(each, stack)
        for field, stack in pack(pieces, fmt, amax).items()
    }


def _every(step: int, values: Tensor) -> Tensor:
    """`contiguous` would leave a single value its stride, and it could then not be viewed as bytes."""
    return values[::step].clone(memory_format=torch.contiguous_format)
