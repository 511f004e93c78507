"""What is asked of a sampler, and what it answers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a submit host reads a run's settings, and need not load it
    import numpy as np


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """What the requests of one batch share. `batch_size` is the most that go to the sampler at once."""

    max_new_tokens: int
    temperature: float
    batch_size: int
    stop_tokens: frozenset[int]
    return_routes: bool


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int


@dataclass(frozen=True)
class Sample:
    """`logprobs` are those of the distribution that was drawn from, temperature included."""

    prompt: list[int]
    response: list[int]
    logprobs: list[float]
    weight_version: int
    routes: "np.ndarray | None" = None
    """The experts chosen for each token but the last: int16 [tokens, layers, top k]."""
