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


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    wide, gain = x.float(), weight.float() + 1 if zero_centered else weight.float()
    mean = _sum_by_halves(wide * wide) * (1 / x.shape[1])
    return ((wide / (mean + eps).double().sqrt().float()) * gain).to(x.dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normal, wide = rms_norm(x.flatten(0, 1).float(), weight, eps, False).view(x.shape), gate.float()
    return (normal * (wide / (1 + exp(-wide)))).to(x.dtype).contiguous()


def add_and_norm(
    x: Tensor, branch: Tensor, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    total = x + branch
    return total, rms_norm(total, weight, eps, zero_centered)


def rotate(
    query: Tensor, key: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, eps: float,
    zero_centered: bool, table: Tensor, positions: Tensor, interleaved: bool, backwards: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    cos, sin = table[positions][:, None].chunk(2, dim=2)
    sin, width = -sin if backwards else sin, table.shape[1]

    def turned(x: Tensor, gain: Tensor | None) -> Tensor:
        x = x if gain is None else rms_norm(x.flatten(0, 1), gain, eps, zero_centered).view(x.shape)
        dim, shape = (3, (-1, 2)) if interleaved else (2, (2, -1))
        first, second = x[..., :width].unflatten(2, shape).unbind(dim)
        pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], dim)
        return torch.cat([pairs.flatten(2), x[..., width:]], 2)

    return turned(query, query_gain), turned(key, key_gain)


def route(
    logits: Tensor, bias: Tensor | None, given: Tensor | None, top: int, sigmoid: bool, normalizes: bool,
    scale: float, groups: int, top_groups: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scores = 1 / (1 + exp(-logits)) if sigmoid else logits
    merits = scores if bias is None else scores + bias
    if groups > 1:
        grouped = merits.unflatten(1, (groups, -1))
        best = _largest(grouped.sort(descending=True).values[..., : 1 + sigmoid].sum(2), top_groups)
        closed = torch.ones(grouped.shape[:2], dtype=torch.bool).scatter(1, best, False)
        merits = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
    chosen = _largest(merits, top) if given is None else given.clone()
    if normalizes:
        scores = torch.full_like(scores, 0 if sigmoid else -torch.inf).scatter(
            1, chosen, scores.gather(1, chosen)
        )
    if sigmoid:
        return chosen, scores.gather(1, chosen) / (
            _sum_by_halves(scores) + 1e-20 if normalizes else 1
        ) * scale
    weights = exp(scores - scores.amax(1, keepdim=True))
    return chosen, weights.gather(1, chosen) / _sum_by_halves(weights) * scale


def _largest(x: Tensor, count: int) -> Tensor:
    return x.sort(dim=1, descending=True, stable=True).indices[:, :count].contiguous()


def log_normalizer(logits: Tensor, inverse_temperature: Tensor) -> tuple[Tensor, Tensor]:
    peaks = logits.amax(1).float() * inverse_temperature
    rows, totals = _LOGITS_AT_A_TIME // logits.shape[1] + 1, []
    for part, factor, peak in zip(
        logits.split(rows), inverse_temperature.split(rows), peaks.split(rows), strict=True
    ):
        weights = exp(part.float() * factor[:, None] - peak[:, None])
        totals += (weights * FIXED_POINT_ONE).long().sum(1).tolist()
    logs = torch.tensor([math.log(max(total, 1) / FIXED_POINT_ONE) for total in totals], dtype=torch.float32)
    return peaks, logs.where(peaks.isfinite(), torch.nan)


def logprob_gradient(
    grad: Tensor, logits: Tensor, tokens: Tensor, inverse_temperature: Tensor, normalizer: Tensor
) -> Tensor:
    weight = (grad * inverse_temperature)[:, None]
    spread = (logits.float() * inverse_temperature[:, None]).sub_(normalizer[:, None]).exp_().mul_(-weight)
    return spread.scatter_add_(1, tokens[:, None], weight).to(logits.dtype)


def _sum_by_halves(x: Tensor) -> Tensor:
    x = pad(x, (0, (1 << (x.shape[1] - 1).bit_length()) - x.shape[1]))
    while x.shape[1] > 1:
        x = torch.add(*x.chunk(2, dim=1))
    return x
