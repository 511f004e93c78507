"""The normalizer of a softmax over the vocabulary, and the gradient of a token's logprob."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels import FIXED_POINT_ONE
from megatron_nvfp4.numerics.kernels.gpu.memory import dense

_ONE = tl.constexpr(FIXED_POINT_ONE)
_STEP = 8192


def log_normalizer(logits: Tensor, inverse_temperature: Tensor) -> tuple[Tensor, Tensor]:
    peaks, logs = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    logits = _whole_rows(logits)
    _log_normalizer[(len(logits),)](
        logits, dense(inverse_temperature), peaks, logs, logits.stride(0), logits.shape[1], _STEP,
        num_warps=16, enable_fp_fusion=False,
    )  # fmt: skip
    return peaks, logs


def logprob_gradient(
    grad: Tensor, logits: Tensor, tokens: Tensor, inverse_temperature: Tensor, normalizer: Tensor
) -> Tensor:
    logits, out = _whole_rows(logits), logits.new_empty(logits.shape)
    _logprob_gradient[len(logits), triton.cdiv(logits.shape[1], _STEP)](
        dense(grad), logits, dense(tokens), dense(inverse_temperature), dense(normalizer), out,
        logits.stride(0), logits.shape[1], _STEP, num_warps=8,
    )  # fmt: skip
    return out


def _whole_rows(logits: Tensor) -> Tensor:
    """Logits cut from a padded vocabulary need no copy."""
    return logits if logits.stride(1) == 1 else logits.contiguous()


@triton.jit
def _log_normalizer(
    logits: tl.tensor, inverse_temperature: tl.tensor, peaks: tl.tensor, logs: tl.tensor, stride: tl.tensor,
    WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    line, factor = logits + row * stride, tl.load(inverse_temperature + row)
    highest = tl.full((STEP,), float("-inf"), tl.float32)
    for start in range(0, WIDTH, STEP):
        highest = tl.maximum(highest, _load(line, start, WIDTH, STEP), propagate_nan=tl.PropagateNan.ALL)
    peak = tl.max(tl.where(highest == highest, highest, float("inf"))) * factor
    total = tl.zeros((STEP,), tl.int64)
    for start in range(0, WIDTH, STEP):
        total += (tl.exp(_load(line, start, WIDTH, STEP) * factor - peak) * _ONE).to(tl.int64)
    log = tl.log(tl.sum(total).to(tl.float64) * (1 / _ONE)).to(tl.float32)
    tl.store(peaks + row, peak)
    tl.store(logs + row, tl.where(tl.abs(peak) < float("inf"), log, float("nan")))


@triton.jit
def _logprob_gradient(
    grad: tl.tensor, logits: tl.tensor, tokens: tl.tensor, inverse_temperature: tl.tensor,
    normalizer: tl.tensor, out: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP
    column, factor = start + tl.arange(0, STEP), tl.load(inverse_temperature + row)
    probs = tl.exp(_load(logits + row * stride, start, WIDTH, STEP) * factor - tl.load(normalizer + row))
    slope = (column == tl.load(tokens + row)).to(tl.float32) - probs
    tl.store(out + row * WIDTH + column, slope * (tl.load(grad + row) * factor), column < WIDTH)


@triton.jit
def _load(line: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    column = start + tl.arange(0, STEP)
    return tl.where(column < WIDTH, tl.load(line + column, column < WIDTH).to(tl.float32), float("-inf"))
