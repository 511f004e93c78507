"""`quantize` and its result. The tensor's device chooses the implementation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import MXFP8, NVFP4, Format
from megatron_nvfp4.numerics import operators
from megatron_nvfp4.numerics.operators import format_key

# Takes this shard's amax and returns the whole tensor's, for tensors that are split over ranks.
AmaxReducer = Callable[[Tensor], Tensor]

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Packed bytes, with the leading dimensions of the input.

    `amax` has one float32 entry for each equal run of rows: one in all (per-tensor), one a row
    (per-token), or one a matrix (a stack of experts). MXFP8 has none.
    """

    codes: Tensor
    scales: Tensor
    amax: Tensor | None
    format: Format

    def __post_init__(self) -> None:
        codes, scales, fmt = self.codes, self.scales, self.format
        if codes.dtype != torch.uint8 or scales.dtype != torch.uint8 or codes.device != scales.device:
            raise InputError(
                f"Codes and scales must be uint8 on one device, but are {codes.dtype} on {codes.device} "
                f"and {scales.dtype} on {scales.device}; use .view(torch.uint8) and .to(device)."
            )
        if codes.shape != (*scales.shape[:-1], scales.shape[-1] * fmt.block_size // fmt.codes_per_byte):
            raise InputError(
                f"Codes of shape {tuple(codes.shape)} and scales of shape {tuple(scales.shape)} do not "
                f"belong together: {type(fmt).__name__} has a scale for each {fmt.block_size} elements."
            )
        _check_amax(self.amax, scales, fmt)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.scales.shape[:-1], self.scales.shape[-1] * self.format.block_size))

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + (0 if self.amax is None else self.amax.nbytes)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return operators.widen(self.codes, self.scales, self.amax, format_key(self.format), dtype)


def quantize(x: Tensor, fmt: Format) -> QuantizedTensor:
    """Quantizes `x` in blocks along its last dimension."""
    _check(x, fmt)
    matrix = _as_matrix(x)
    amax = operators.matrix_amax([matrix]) if fmt.scales_whole_tensor else None
    return _quantize(matrix, None, amax, fmt, x.shape[:-1], with_products=False)[0]


def quantize_experts(
    weights: Sequence[Tensor], fmt: Format, reduce_amax: AmaxReducer | None = None, amax: Tensor | None = None
) -> QuantizedTensor:
    """Quantizes equally shaped matrices, each with its own outer scale, into one stack."""
    matrices = list(weights)
    check_alike(matrices)
    _check(matrices[0], fmt)
    with torch.no_grad():
        amax = (operators.matrix_amax(matrices) if amax is None else amax) if fmt.has_outer_scale else None
        if amax is not None and reduce_amax:
            amax = _reduced(amax, reduce_amax)
        codes, scales = operators.quantize_matrices(matrices, amax, format_key(fmt))
    return QuantizedTensor(codes, scales, amax, fmt)


def quantize_input(
    x: Tensor,
    probs: Tensor | None,
    counts: Tensor,
    fmt: Format,
    reduce_amax: AmaxReducer | None,
    *,
    with_products: bool,
) -> tuple[QuantizedTensor, Tensor]:
    """Quantizes `x` or `swiglu(x, probs)`, and from the same pass gives what a GEMM multiplies.

    Rows are sorted by expert. A per-tensor scale covers one expert's rows, as in TE.
    """
    _check(x, fmt)
    x, amax = x.detach(), None
    if fmt.scales_whole_tensor or (reduce_amax and fmt.has_outer_scale):
        if probs is not None:
            x, probs = operators.swiglu(x, probs), None
        amax = row_amax(x)
        if fmt.scales_whole_tensor:
            expert = torch.repeat_interleave(counts.to(x.device), output_size=x.shape[0]).long()
            amax = amax.new_zeros(counts.shape[0]).scatter_reduce(0, expert, amax, "amax")
        amax = _reduced(amax, reduce_amax) if reduce_amax else amax
        amax = amax[expert] if fmt.scales_whole_tensor else amax
    return _quantize(_as_matrix(x), probs, amax, fmt, x.shape[:-1], with_products=with_products)


def row_amax(x: Tensor) -> Tensor:
    """A NaN makes its row's amax NaN, so it survives quantization and reaches the loss."""
    _check_type(x)
    return operators.row_amax(_as_matrix(x))


def check_alike(weights: Sequence[Tensor]) -> None:
    if not len(weights):
        raise InputError("There are no expert weights; pass at least one matrix.")
    shape, dtype, device = weights[0].shape, weights[0].dtype, weights[0].device
    for index, weight in enumerate(weights):
        if len(shape) != 2 or weight.shape != shape or weight.dtype != dtype or weight.device != device:
            raise InputError(
                f"Expert weights must be matrices of one shape, type and device, but weight {index} is "
                f"{tuple(weight.shape)} {weight.dtype} on {weight.device} and weight 0 is "
                f"{tuple(shape)} {dtype} on {device}."
            )


def _quantize(
    matrix: Tensor,
    probs: Tensor | None,
    amax: Tensor | None,
    fmt: Format,
    leading: Sequence[int],
    *,
    with_products: bool,
) -> tuple[QuantizedTensor, Tensor]:
    codes, scales, found, products = operators.quantize_rows(
        matrix, probs, amax, format_key(fmt), with_products
    )
    if len(leading) != 1:
        codes, scales = codes.view(*leading, codes.shape[1]), scales.view(*leading, scales.shape[1])
    amax = found if amax is None and fmt.has_outer_scale else amax
    return QuantizedTensor(codes, scales, amax, fmt), products


def _reduced(amax: Tensor, reduce_amax: AmaxReducer) -> Tensor:
    whole = reduce_amax(amax)
    if (whole.shape, whole.dtype, whole.device) != (amax.shape, amax.dtype, amax.device):
        raise InputError("An amax reducer must keep its argument's shape, type and device.")
    return whole


def _as_matrix(x: Tensor) -> Tensor:
    return x.detach() if x.ndim == 2 else x.detach().reshape(_rows(x), x.shape[-1])


def _rows(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def _check_amax(amax: Tensor | None, x: Tensor, fmt: Format) -> None:
    if isinstance(fmt, MXFP8):
        if amax is not None:
            raise InputError("MXFP8 has no outer scale; pass None as its amax.")
        return
    if amax is None or amax.dtype != torch.float32 or amax.device != x.device:
        found = None if amax is None else f"{amax.dtype} on {amax.device}"
        raise InputError(f"NVFP4 needs a float32 amax on {x.device}, but it is {found}.")
    if _rows(x) and (not amax.numel() or _rows(x) % amax.numel()):
        raise InputError(f"{amax.numel()} amax entries cannot each cover an equal run of {_rows(x)} rows.")


def _check_type(x: Tensor) -> None:
    if x.dtype not in FLOAT_TYPES:
        raise InputError(f"Cannot quantize {x.dtype}; convert it to bfloat16, float16 or float32.")


def _check(x: Tensor, fmt: Format) -> None:
    if not isinstance(fmt, (NVFP4, MXFP8)):
        raise InputError(f"The format is {fmt!r}; pass an NVFP4(...) or MXFP8() object.")
    _check_type(x)
    shape = tuple(x.shape)
    if not shape or not shape[-1] or shape[-1] % fmt.block_size:
        raise InputError(
            f"{type(fmt).__name__} needs a last dimension that is a positive multiple of "
            f"{fmt.block_size}, but the shape is {shape}; pad it or keep this tensor in BF16."
        )
    if (1, *shape)[-2] % fmt.block_rows:
        raise InputError(
            f"16x16 blocks need a multiple of 16 rows, but the shape is {shape}; use block='1x16'."
        )
