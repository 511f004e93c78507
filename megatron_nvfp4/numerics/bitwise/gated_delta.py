"""The steps of a gated delta layer: a short convolution, the delta rule, and a gated norm.

The rule goes token by token in float32, and a sampler keeps that state unrounded. So it does not matter where
a sequence is cut into prefills and decoding steps.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.bitwise import operators
from megatron_nvfp4.numerics.bitwise.attention import Sequences
from megatron_nvfp4.numerics.bitwise.autograd import with_gradient_of
from megatron_nvfp4.numerics.bitwise.dense import require_bf16


@dataclass(frozen=True)
class States:
    """What a sampler keeps of a layer's earlier tokens. A sequence without any never reads its line."""

    windows: Tensor
    """BF16 [lines, channels, taps - 1]: the convolution's last inputs, the oldest first."""
    matrices: Tensor
    """Float32 [lines, value heads, value width, key width]."""
    lines: Tensor
    """Of `state_lines`."""


def state_lines(own: Tensor, copies: Tensor | None = None, copied_after: Tensor | None = None) -> Tensor:
    """int32 [sequences, 3]. A row that only fills a batch may have a negative line, and then keeps nothing.

    For a cache of prefixes, the state after so many of the new tokens, at least one, also goes to a line in
    `copies`, unless that is negative.
    """
    if copies is None or copied_after is None:
        copies = copied_after = torch.full_like(own, -1)
    return torch.stack([own, copies.where(own >= 0, -1), copied_after], 1).int()


def convolve(x: Tensor, taps: Tensor, sequences: Sequences, states: States | None) -> Tensor:
    """The SiLU of a causal convolution of [rows, channels] with [channels, taps]. It has no gradient."""
    windows, lines = (None, None) if states is None else (states.windows, states.lines)
    require_bf16(x, taps, windows)
    if x.shape[1:] != taps.shape[:1]:
        raise InputError(f"An input of shape {tuple(x.shape)} does not fit taps of {tuple(taps.shape)}.")
    if states is not None:
        _require_fit(states.windows, (len(taps), taps.shape[1] - 1), states.lines, sequences)
    return operators.convolve(
        x, taps, sequences.spans, sequences.step, sequences.most_queries, windows, lines
    )


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, write: Tensor, forget: Tensor, log_rate: Tensor, bias: Tensor,
    sequences: Sequences, states: States | None,
) -> Tensor:  # fmt: skip
    """As `operators.delta_rule` defines it. It has no gradient."""
    require_bf16(query, key, value, write, forget)
    rows, heads, width = value.shape
    shapes = [tensor.shape for tensor in (key, write, forget, log_rate, bias)]
    expected = [query.shape, (rows, heads), (rows, heads), (heads,), (heads,)]
    if shapes != expected or len(query) != rows or heads % query.shape[1]:
        raise InputError(
            f"Queries {tuple(query.shape)} and values {tuple(value.shape)} do not fit keys, gates, rates and "
            f"biases of {[tuple(shape) for shape in shapes]}."
        )
    matrices, lines = (None, None) if states is None else (states.matrices, states.lines)
    if states is not None:
        if states.matrices.dtype != torch.float32 or not states.matrices[0].is_contiguous():
            raise InputError(
                f"Bitwise mode keeps a gated delta layer's state in dense float32, but was given "
                f"{states.matrices.dtype} with strides {states.matrices.stride()}."
            )
        _require_fit(states.matrices, (heads, width, key.shape[2]), states.lines, sequences)
    return operators.delta_rule(
        query, key, value, write, forget, log_rate, bias,
        sequences.spans, sequences.step, sequences.most_queries, matrices, lines,
    )  # fmt: skip


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    """`rms_norm` of [rows, heads, width] times the SiLU of the gate, with one rounding."""
    require_bf16(x, gate, gain)
    if x.ndim != 3 or gate.shape != x.shape or gain.shape != x.shape[2:]:
        raise InputError(
            f"An input of shape {tuple(x.shape)} does not fit a gate of {tuple(gate.shape)} and a norm of "
            f"{tuple(gain.shape)}."
        )

    def ordinary(x: Tensor, gate: Tensor, gain: Tensor) -> Tensor:
        normal = functional.rms_norm(x.float(), gain.shape, gain.float(), eps)
        return (normal * functional.silu(gate.float())).to(x.dtype)

    return with_gradient_of(ordinary, partial(operators.gated_norm, eps=eps), x, gate, gain)


def _require_fit(stored: Tensor, shape: tuple[int, ...], lines: Tensor, sequences: Sequences) -> None:
    if stored.shape[1:] != shape or (lines.dtype, lines.shape) != (torch.int32, (len(sequences.spans), 3)):
        raise InputError(
            f"States of shape {tuple(stored.shape)} with lines of {lines.dtype} {tuple(lines.shape)} do not "
            f"fit {len(sequences.spans)} sequences that each need {shape}."
        )
