"""Grouped products, one expert at a time so that its widened weights stay in cache.

They compute in float32 and round once: BF16 products are slow on CPUs without AVX-512.
Forward products give a row the same bits in any batch; gradients use the faster BLAS library.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics import reference
from megatron_nvfp4.numerics.kernels.cpu.convert import widen
from megatron_nvfp4.numerics.kernels.cpu.dense_product import multiply_into


def product(x: Tensor, weights: list[Tensor], counts: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
    matrices = weights[0] if weights[0].ndim == 3 else weights
    counts = _without_spare_rows(counts, len(matrices))
    total = _multiply(x, matrices.__getitem__, counts, weights[0].shape[-2 if transpose else -1], transpose)
    return _finish(total, counts, bias, x.dtype)


def packed_product(
    x: Tensor,
    x_amax: Tensor | None,
    x_format: Format | None,
    codes: Tensor,
    scales: Tensor,
    amax: Tensor | None,
    fmt: Format,
    counts: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    counts = _without_spare_rows(counts, len(codes))

    def matrix(expert: int) -> Tensor:
        return widen(codes[expert], scales[expert], None, fmt, torch.float32)

    total = _multiply(x, matrix, counts, codes.shape[1], True)
    if amax is not None:
        total = reference.apply_outer_scales(total, x_amax, x_format, amax.repeat_interleave(counts), fmt)
    return _finish(total, counts, bias, dtype)


def packed_input_gradient(
    grad: Tensor, codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: Format, counts: Tensor
) -> Tensor:
    def matrix(expert: int) -> Tensor:
        return widen(
            codes[expert], scales[expert], None if amax is None else amax[expert], fmt, grad.dtype
        ).float()

    return _multiply(grad, matrix, counts, scales.shape[2] * fmt.block_size, False).to(grad.dtype)


def weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    out = grad.new_empty(len(counts), grad.shape[1], x.shape[1])
    grad, x = grad.float(), x.float()
    for expert, rows in _segments(counts, len(x)):
        out[expert] = grad[rows].T @ x[rows]
    return out


def _without_spare_rows(counts: Tensor, experts: int) -> Tensor:
    """Gives them to the last expert. Only a GPU gains from skipping them."""
    return torch.cat([counts[: experts - 1], counts[experts - 1 :].sum(0, True, dtype=counts.dtype)])


def _multiply(
    x: Tensor, matrix: Callable[[int], Tensor], counts: Tensor, width: int, transpose: bool
) -> Tensor:
    x = x.float()
    total = x.new_empty(len(x), width)
    for expert, rows in _segments(counts, len(x)):
        if rows.stop == rows.start:
            continue
        if transpose:
            multiply_into(total[rows], x[rows], matrix(expert))
        else:
            torch.mm(x[rows], matrix(expert).float(), out=total[rows])
    return total


def _finish(total: Tensor, counts: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (total if bias is None else total + bias.float().repeat_interleave(counts, dim=0)).to(dtype)


def _segments(counts: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    sizes = counts.tolist()
    if sum(sizes) != rows or min(sizes) < 0:
        raise InputError(f"The experts' row counts {sizes} must add up to the input's {rows} rows.")
    start = 0
    for expert, size in enumerate(sizes):
        yield expert, slice(start, start + size)
        start += size
