"""The `torch.library` operators, under `torch.ops.megatron_nvfp4`.

Each function here gives an operator's signature and the shapes of its results, which is all that
`torch.compile` needs. Its namesakes in `kernels.cpu` and `kernels.gpu` do the work, and load on
first use. Callers check shapes first, because the kernels read raw memory. A `str` argument is a
`format_key`. Rows are sorted by expert, and `counts` holds the rows of each. For a forward product
it may end with one more entry: spare rows of no expert, whose results are undefined. Arguments
whose names begin with `out_` are written to.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor

from megatron_nvfp4.formats import MXFP8, NVFP4, Format
from megatron_nvfp4.numerics.kernels import empty_packed

_LIBRARY = torch.library.Library("megatron_nvfp4", "DEF")


def format_key(fmt: Format) -> str:
    if isinstance(fmt, MXFP8):
        return "mxfp8"
    return f"{fmt.scaling} {fmt.block} {fmt.four_over_six} {int(fmt.fast_error)} {int(fmt.e4m3_max)}"


def optional_key(fmt: Format | None) -> str | None:
    return None if fmt is None else format_key(fmt)


def _format(key: str) -> Format:
    return MXFP8() if key == "mxfp8" else _nvfp4(*key.split())


@cache
def _nvfp4(scaling: Any, block: Any, error: Any, fast: str, top: str) -> NVFP4:
    error = None if error == "None" else error
    return NVFP4(
        scaling=scaling,
        block=block,
        four_over_six=error,
        fast_error=fast == "1",
        e4m3_max=cast(Any, int(top)),
    )


@cache
def _kernel(device: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f"megatron_nvfp4.numerics.kernels.{device}"), name)


def _run(device: str, name: str, *args: Any) -> Any:
    return _kernel(device, name)(*[_format(arg) if isinstance(arg, str) else arg for arg in args])


def _run_on_cpu(name: str, *args: Any) -> Any:
    # Autocast would turn the float32 products into BF16 ones.
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return _run("cpu", name, *args)
    return _run("cpu", name, *args)


def _run_on_gpu(name: str, *args: Any) -> Any:
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(args[0] if isinstance(args[0], Tensor) else args[0][0]):
        return _run("gpu", name, *args)


def operator[Signature: Callable[..., Any]](shapes: Signature) -> Signature:
    name = shapes.__name__
    written = [argument for argument in inspect.signature(shapes).parameters if argument.startswith("out_")]
    _LIBRARY.define(name + torch.library.infer_schema(shapes, mutates_args=written))
    _LIBRARY.impl(name, partial(_run_on_cpu, name), "CPU")
    _LIBRARY.impl(name, partial(_run_on_gpu, name), "CUDA")
    torch.library.register_fake(f"megatron_nvfp4::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.megatron_nvfp4, name).default


@operator
def row_amax(x: Tensor) -> Tensor:
    """The largest magnitude of each row; NaN if the row holds one."""
    return x.new_empty(x.shape[0], dtype=torch.float32)


@operator
def matrix_amax(matrices: list[Tensor]) -> Tensor:
    """The same for each of some equally shaped matrices."""
    return matrices[0].new_empty(len(matrices), dtype=torch.float32)


@operator
def quantize_rows(
    x: Tensor, probs: Tensor | None, amax: Tensor | None, fmt: str, with_products: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Quantizes `x`, or `swiglu(x, probs)`. `amax` has an entry for each equal run of rows.

    Returns codes, scales, each row's amax (if NVFP4 was given none) and code times block scale in
    BF16 (if asked for), with the columns in the order that this device's `packed_product` reads.
    What is not made comes back empty.
    """
    shape = x.shape[0], x.shape[1] // (1 if probs is None else 2)
    found = x.new_empty(shape[0] if amax is None and fmt != "mxfp8" else 0, dtype=torch.float32)
    products = x.new_empty(shape if with_products else (0,), dtype=torch.bfloat16)
    return *empty_packed(x, shape, _format(fmt)), found, products


@operator
def quantize_matrices(matrices: list[Tensor], amax: Tensor | None, fmt: str) -> tuple[Tensor, Tensor]:
    """The stacked codes and scales of equally shaped matrices, with an `amax` for each."""
    return empty_packed(matrices[0], (len(matrices), *matrices[0].shape), _format(fmt))


@operator
def quantize_matrices_into(
    matrices: list[Tensor], amax: Tensor | None, fmt: str, out_codes: Tensor, out_scales: Tensor
) -> None:
    """The same into given bytes, which are contiguous and start at a multiple of 16."""


@operator
def widen(codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: str, dtype: torch.dtype) -> Tensor:
    """The values that the bytes stand for; without `amax`, code times block scale."""
    return codes.new_empty(*scales.shape[:-1], scales.shape[-1] * _format(fmt).block_size, dtype=dtype)


@operator
def swiglu(hidden: Tensor, probs: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape[0], hidden.shape[1] // 2)


@operator
def swiglu_gradient(grad: Tensor, hidden: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), probs.new_empty(probs.shape)


@operator
def product(x: Tensor, weights: list[Tensor], counts: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
    """x·Wᵀ, or x·W without `transpose`. `weights` holds a matrix for each expert, or one stack."""
    return x.new_empty(x.shape[0], weights[0].shape[-2 if transpose else -1])


@operator
def packed_product(
    x: Tensor,
    x_amax: Tensor | None,
    x_format: str | None,
    codes: Tensor,
    scales: Tensor,
    amax: Tensor | None,
    fmt: str,
    counts: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """x·Wᵀ with the outer scales applied last. With `x_format`, `x` holds `quantize_rows`' products."""
    return x.new_empty(x.shape[0], codes.shape[1], dtype=dtype)


@operator
def packed_input_gradient(
    grad: Tensor, codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: str, counts: Tensor
) -> Tensor:
    """dY·W, with the weights dequantized to the gradient's type first."""
    return grad.new_empty(grad.shape[0], scales.shape[2] * _format(fmt).block_size)


@operator
def weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    """dYᵀ·X for each expert, stacked."""
    return grad.new_empty(counts.shape[0], grad.shape[1], x.shape[1])


@operator
def sort_by_expert(chosen: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives each of [tokens, top k] choices a row, stably sorted. Choices of no expert get the spare rows.

    Returns `counts`, each row's token, each row's probability, and each choice's row (-1 if spare).
    """
    counts, tokens, rows = (
        chosen.new_empty(shape, dtype=torch.int32) for shape in (experts + 1, chosen.numel(), chosen.shape)
    )
    return counts, tokens, probs.new_empty(chosen.numel()), rows


@operator
def add_rows(x: Tensor, rows: Tensor) -> Tensor:
    """For each line of `rows`, the float32 sum of those rows of `x` in ascending order, leaving out -1."""
    return x.new_empty(rows.shape[0], x.shape[1])


@operator
def packed_experts(
    x: Tensor, chosen: Tensor, probs: Tensor,
    fc1_codes: Tensor, fc1_scales: Tensor, fc1_amax: Tensor | None, fc1_format: str,
    fc2_codes: Tensor, fc2_scales: Tensor, fc2_amax: Tensor | None, fc2_format: str,
    fc1_activations: str | None, fc2_activations: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`routing.expert_results` for BF16 tokens, widths in multiples of 32, and no scale that spans tokens."""
    return x.new_empty(chosen.numel(), fc2_codes.shape[1]), chosen.new_empty(chosen.shape, dtype=torch.int32)
