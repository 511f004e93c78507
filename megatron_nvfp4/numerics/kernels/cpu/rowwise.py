"""Operators on single rows, from elementwise steps that round alike wherever an element lies."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.numerics.kernels import FIXED_POINT_ONE
from megatron_nvfp4.numerics.kernels.cpu.exponentials import exp

_LOGITS_AT_A_TIME = 1 << 20


def swiglu(hidden: Tensor, probs: Tensor) -> Tensor:
    gate, up = hidden.float().chunk(2, dim=1)
    return (((gate / (1 + exp(-gate))) * up) * probs.float()[:, None]).to(hidden.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    mean = _sum_by_halves(wide * wide) * (1 / x.shape[1])
    return ((wide / (mean + eps).double().sqrt().float()) * weight.float()).to(x.dtype)


def rotate(x: Tensor, table: Tensor, positions: Tensor, backwards: bool) -> Tensor:
    cos, sin = table[positions][:, None].chunk(2, dim=2)
    first, second = x.chunk(2, dim=2)
    sin = -sin if backwards else sin
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)


def top_experts(logits: Tensor, count: int) -> Tensor:
    return logits.sort(dim=1, descending=True, stable=True).indices[:, :count].contiguous()


def expert_probs(logits: Tensor, chosen: Tensor, among_chosen: bool) -> Tensor:
    if among_chosen:
        logits = torch.full_like(logits, -torch.inf).scatter(1, chosen, logits.gather(1, chosen))
    weights = exp(logits - logits.amax(1, keepdim=True))
    return weights.gather(1, chosen) / _sum_by_halves(weights)


def log_normalizer(logits: Tensor, coldness: Tensor) -> tuple[Tensor, Tensor]:
    peaks = logits.amax(1).float() * coldness
    rows, totals = _LOGITS_AT_A_TIME // logits.shape[1] + 1, []
    for part, factor, peak in zip(logits.split(rows), coldness.split(rows), peaks.split(rows), strict=True):
        weights = exp(part.float() * factor[:, None] - peak[:, None])
        totals += (weights * FIXED_POINT_ONE).long().sum(1).tolist()
    logs = torch.tensor([math.log(max(total, 1) / FIXED_POINT_ONE) for total in totals], dtype=torch.float32)
    return peaks, logs.where(peaks.isfinite(), torch.nan)


def logprob_gradient(
    grad: Tensor, logits: Tensor, tokens: Tensor, coldness: Tensor, normalizer: Tensor
) -> Tensor:
    weight = (grad * coldness)[:, None]
    spread = (logits.float() * coldness[:, None]).sub_(normalizer[:, None]).exp_().mul_(-weight)
    return spread.scatter_add_(1, tokens[:, None], weight).to(logits.dtype)


def _sum_by_halves(x: Tensor) -> Tensor:
    x = pad(x, (0, (1 << (x.shape[1] - 1).bit_length()) - x.shape[1]))
    while x.shape[1] > 1:
        x = torch.add(*x.chunk(2, dim=1))
    return x
