"""The log-softmax over the vocabulary, at a temperature."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.bitwise import operators
from megatron_nvfp4.numerics.quantizer import FLOAT_TYPES


def token_logprobs(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    """The float32 logprob of each token, with the bits that a sampler in bitwise mode reports.

    `logits` is [..., vocabulary], without columns that only pad the vocabulary, and `tokens` is [...].
    """
    if logits.dtype not in FLOAT_TYPES or not logits.ndim or tokens.shape != logits.shape[:-1]:
        raise InputError(
            f"Logits of shape {tuple(logits.shape)} and type {logits.dtype} do not fit tokens of shape "
            f"{tuple(tokens.shape)}. Pass floats [..., vocabulary] and one token for each row."
        )
    if not temperature > 0:
        raise InputError(f"The temperature is {temperature}; it must be above 0.")
    rows = logits.reshape(-1, logits.shape[-1])
    return _TokenLogprobs.apply(rows, tokens.flatten().long(), _inverse(rows, temperature)).view(tokens.shape)


def log_softmax(logits: Tensor, temperature: float | Tensor) -> Tensor:
    """`token_logprobs` of every token, for a sampler. A tensor gives each row its own temperature."""
    inverse_temperature = _inverse(logits, temperature)
    peaks, logs = operators.log_normalizer(logits, inverse_temperature)
    return (logits * inverse_temperature[:, None]).sub_(peaks[:, None]).sub_(logs[:, None])


def _inverse(logits: Tensor, temperature: float | Tensor) -> Tensor:
    """One over the temperature, after that was rounded to float32 as engines hold it."""
    ones = logits.new_ones(len(logits), dtype=torch.float32)
    return ones / (ones * temperature)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, inverse_temperature: Tensor) -> Tensor:
        peaks, logs = operators.log_normalizer(logits, inverse_temperature)
        ctx.save_for_backward(logits, tokens, inverse_temperature, peaks + logs)
        return (logits.gather(1, tokens[:, None])[:, 0] * inverse_temperature - peaks) - logs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return operators.logprob_gradient(grad, *ctx.saved_tensors), None, None
