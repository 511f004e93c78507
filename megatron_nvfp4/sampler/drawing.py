"""Draws a token for each row of logits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.numerics.bitwise.logprobs import log_softmax

_CHUNK = 512


def draw(logits: Tensor, uniform: Tensor, temperature: float, bitwise: bool = False) -> tuple[Tensor, Tensor]:
    """The tokens and their logprobs, which are NaN where a row's logits hold NaN or +Inf."""
    logprobs = log_softmax(logits, temperature) if bitwise else (logits.float() / temperature).log_softmax(-1)
    # First a chunk, then a token in it: a running sum over a whole vocabulary is slow on a GPU.
    chunks = pad(logprobs, (0, -logits.shape[1] % _CHUNK), value=-torch.inf).exp_().unflatten(1, (-1, _CHUNK))
    edges = pad(chunks.sum(2).cumsum(1, dtype=torch.float64), (1, 0))
    target = uniform[:, None] * edges[:, -1:]
    chunk = (torch.searchsorted(edges, target, right=True) - 1).clamp(0, chunks.shape[1] - 1)
    start, end = edges.gather(1, chunk), edges.gather(1, chunk + 1)
    inside = chunks.take_along_dim(chunk[:, :, None], 1)[:, 0].cumsum(1, dtype=torch.float64)
    offset = torch.searchsorted(inside, (target - start) / (end - start) * inside[:, -1:], right=True)
    tokens = (chunk * _CHUNK + offset).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
