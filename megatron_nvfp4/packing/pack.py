"""Turns matrices into the fields that store them. Export and sync both get their bytes here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics.quantizer import quantize_experts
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
