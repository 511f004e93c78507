"""Compiles the experts' GPU kernels side by side. Met one after another, they hold up a first step."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from megatron_nvfp4.formats import Format, LinearNumerics
from megatron_nvfp4.numerics import matmul, operators
from megatron_nvfp4.numerics.kernels import empty_packed
from megatron_nvfp4.numerics.quantizer import QuantizedTensor, quantize_experts, quantize_input
from megatron_nvfp4.numerics.routing import routed_experts


class ExpertLinear(NamedTuple):
    outputs: int
    inputs: int
    numerics: LinearNumerics
    after_swiglu: bool


@contextmanager
def compiling(linears: Iterable[ExpertLinear], probs: torch.dtype, device: torch.device) -> Iterator[None]:
    """Runs each kernel on two rows, in threads, until the block ends. Capture no CUDA graph inside it."""
    if device.type != "cuda":
        yield
        return
    operators.row_amax(torch.zeros(1, 16, device=device))  # Triton starts up in one thread
    with ThreadPoolExecutor(thread_name_prefix="compiler") as pool:
        jobs = [pool.submit(job) for linear in set(linears) for job in _jobs(linear, probs, device)]
        yield
        for job in jobs:
            job.result()


def _jobs(linear: ExpertLinear, probs: torch.dtype, device: torch.device) -> Iterator[Callable[[], object]]:
    zeros = partial(torch.zeros, dtype=torch.bfloat16, device=device)
    fmt, activations = linear.numerics.weights, linear.numerics.activations
    x, grad, stack = (
        zeros(2, linear.inputs),
        zeros(2, linear.outputs),
        zeros(2, linear.outputs, linear.inputs),
    )
    counts = torch.ones(2, dtype=torch.int64, device=device)
    source, weighting = (x.repeat(1, 2), zeros(2, dtype=probs)) if linear.after_swiglu else (x, None)
    yield partial(matmul.weight_gradient, grad, x, counts)
    if fmt is None:
        for weights in (stack, stack.unbind()):
            yield partial(matmul.forward_product, source, weighting, weights, counts, None)
        yield partial(matmul.input_gradient, grad, stack.unbind(), counts)
        return
    amax = zeros(2, dtype=torch.float32)
    codes, scales = (part.zero_() for part in empty_packed(x, stack.shape, fmt))
    packed = QuantizedTensor(codes, scales, amax if fmt.has_outer_scale else None, fmt)
    yield partial(quantize_experts, stack.unbind(), fmt)
    yield partial(matmul.input_gradient, grad, packed, counts)
    if activations is not None:
        yield partial(quantize_input, source, weighting, counts, activations, None, with_products=True)
    key = operators.optional_key(activations)
    row_amax = amax if activations and activations.has_outer_scale else None
    yield partial(
        operators.packed_product, x, row_amax, key, *matmul.packed_parts(packed), counts, None, x.dtype
    )
    if linear.after_swiglu:
        # Each of these counts selects another tiling. The first call would compile them one by one.
        for tokens in (1, 24, 64, 640):
            yield partial(_sample, packed, activations, tokens)


def _sample(fc2: QuantizedTensor, activations: Format | None, tokens: int) -> None:
    experts, hidden, width = fc2.shape
    codes, scales = (
        part.zero_() for part in empty_packed(fc2.codes, (experts, 2 * width, hidden), fc2.format)
    )
    fc1, x = replace(fc2, codes=codes, scales=scales), codes.new_zeros(tokens, hidden, dtype=torch.bfloat16)
    chosen, probs = (codes.new_zeros(tokens, 2, dtype=dtype) for dtype in (torch.int64, torch.float32))
    routed_experts(x, chosen, probs, fc1, fc2, activations, activations)
