"""Takes tokens to their experts and back."""

import torch
from torch import Tensor

from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics.kernels.cpu.convert import quantize_rows
from megatron_nvfp4.numerics.kernels.cpu.products import packed_product
from megatron_nvfp4.numerics.kernels.cpu.rowwise import swiglu


def sort_by_expert(chosen: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    here = (chosen >= 0) & (chosen < experts)
    keys = torch.where(here, chosen, experts).flatten()
    order = keys.argsort(stable=True)
    rows = torch.where(here, order.argsort().view(chosen.shape), -1)
    counts = keys.bincount(minlength=experts + 1)
    return counts.int(), (order // chosen.shape[1]).int(), probs.flatten()[order], rows.int()


def add_rows(x: Tensor, rows: Tensor) -> Tensor:
    total = x.new_zeros(len(rows), x.shape[1], dtype=torch.float32)
    for row in rows.sort().values.unbind(1):
        total += torch.where(row[:, None] >= 0, x[row], 0)
    return total.to(x.dtype)


def packed_experts(
    x: Tensor, chosen: Tensor, probs: Tensor,
    fc1_codes: Tensor, fc1_scales: Tensor, fc1_amax: Tensor | None, fc1_format: Format,
    fc2_codes: Tensor, fc2_scales: Tensor, fc2_amax: Tensor | None, fc2_format: Format,
    fc1_activations: Format | None, fc2_activations: Format | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    counts, tokens, row_probs, rows = sort_by_expert(chosen, probs, len(fc1_codes))
    values, amax = _quantized(x, None, fc1_activations)
    values, amax = values[tokens], None if amax is None else amax[tokens]
    fc1, fc2 = (fc1_codes, fc1_scales, fc1_amax, fc1_format), (fc2_codes, fc2_scales, fc2_amax, fc2_format)
    hidden = packed_product(values, amax, fc1_activations, *fc1, counts, None, x.dtype)
    values, amax = _quantized(hidden, row_probs, fc2_activations)
    return packed_product(values, amax, fc2_activations, *fc2, counts, None, x.dtype), rows


def _quantized(x: Tensor, probs: Tensor | None, fmt: Format | None) -> tuple[Tensor, Tensor | None]:
    if fmt is None:
        return x if probs is None else swiglu(x, probs), None
    _, _, amax, products = quantize_rows(x, probs, None, fmt, True)
    return products, amax if fmt.has_outer_scale else None
