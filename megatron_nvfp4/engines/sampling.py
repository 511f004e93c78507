"""Samples from servers over HTTP. They draw their own random numbers, so seeds go unused."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import CancelledError, wait
from functools import partial
from itertools import batched

import numpy as np
import torch.distributed as dist

from megatron_nvfp4.engines.http import Server, in_background
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.sampler.types import Request, Sample, SamplingParams
from megatron_nvfp4.targets.sglang import ROUTES_FLAG


class RemoteSampler(ABC):
    name: str
    length_remedy: str
    temperature_remedy: str

    def __init__(
        self, urls: Sequence[str], timeout: float, shapes: ModelShapes, run: str | None = None
    ) -> None:
        """`run` is what the engines of the sync were given."""
        self._shapes, self._run = shapes, run
        self._servers = [Server(self.name, url, timeout, quiet=True) for url in urls]
        self._follow_temperature: set[Server] = set()
        self.cancelled = threading.Event()

    def require_room(self, prompt_tokens: int, new_tokens: int) -> None:
        """A server would cut such a response short, and it would pass for a finished one."""
        for server in self._servers:
            if (limit := self._length_limit(server)) < prompt_tokens + new_tokens:
                raise InputError(
                    f"{server.name} takes {limit} tokens a request, and the longest prompt ({prompt_tokens}) "
                    f"with rollout.max_new_tokens ({new_tokens}) needs more. {self.length_remedy}"
                )

    def generate(self, requests: list[Request], settings: SamplingParams) -> list[Sample]:
        """Each server gets a consecutive part of the step's requests, so a group shares its cached prompt."""
        shares: dict[Server, list[Request]] = {}
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        for place, request in enumerate(requests, rank * len(requests)):
            server = self._servers[place * len(self._servers) // (ranks * len(requests))]
            shares.setdefault(server, []).append(request)
        for server in shares.keys() - self._follow_temperature if settings.temperature != 1 else ():
            self._require_logprobs_at_temperature(server, shares[server][0].prompt)
        futures = [
            in_background(partial(self._generate, server, batch, settings))
            for server, share in shares.items()
            for batch in batched(share, settings.batch_size)
        ]
        unanswered = set(futures)
        while unanswered:
            if self.cancelled.is_set():
                raise CancelledError
            answered, unanswered = wait(unanswered, timeout=0.5, return_when="FIRST_EXCEPTION")
            for future in answered:
                future.result()
        return [sample for future in futures for sample in future.result()]

    @abstractmethod
    def _length_limit(self, server: Server) -> int:
        """Of a prompt and its response together."""

    @abstractmethod
    def _top_logprobs(self, server: Server, prompt: list[int], temperature: float, count: int) -> list[float]:
        """Of the likeliest next tokens."""

    @abstractmethod
    def _generate(
        self, server: Server, requests: Sequence[Request], settings: SamplingParams
    ) -> list[Sample]: ...

    def _require_logprobs_at_temperature(self, server: Server, prompt: list[int]) -> None:
        """No route shows this setting. But half the temperature must double the range of the logprobs."""
        warm, cool = (np.ptp(self._top_logprobs(server, prompt, value, 16)) for value in (1.0, 0.5))
        if cool < 1.5 * warm:
            raise RunError(
                f"{server.name} reports the logprobs of temperature 1, not those that it draws from, which "
                f"would skew every importance weight. {self.temperature_remedy}"
            )
        self._follow_temperature.add(server)

    def _require_sound(self, server: Server, sample: Sample, ran_out: bool, settings: SamplingParams) -> None:
        """`ran_out` is whether the server ended it for its length."""
        vocabulary, count = self._shapes.text_config["vocab_size"], len(sample.response)
        for token in sample.response:
            if type(token) is not int or not 0 <= token < vocabulary:
                raise RunError(
                    f"{server.name} returned the token {token!r}, and the vocabulary has {vocabulary} "
                    "tokens. Start it on an export of this model."
                )
        if count != len(sample.logprobs) or count > settings.max_new_tokens:
            raise ValueError(
                f"its {len(sample.logprobs)} logprobs are not one for each token of the response"
            )
        if not all(value is not None and math.isfinite(value) for value in sample.logprobs):
            raise RunError(f"{server.name} returned logprobs that are NaN or Inf. See its log.")
        if ran_out and count < settings.max_new_tokens and sample.response[-1] not in settings.stop_tokens:
            raise RunError(
                f"{server.name} cut a response off after {count} tokens, short of rollout.max_new_tokens "
                f"({settings.max_new_tokens}). {self.length_remedy}"
            )

    def _checked_routes(self, server: Server, flat: np.ndarray, sample: Sample) -> np.ndarray:
        """A back end that records no routes answers with zeros, so each token's experts must differ."""
        shapes, tokens = self._shapes, len(sample.prompt) + len(sample.response) - 1
        routed = sorted({linear.layer or 0 for linear in shapes.linears if linear.routed and not linear.mtp})
        if flat.size and not flat.size % (tokens * len(shapes.layer_names)):
            routes = flat.reshape(tokens, len(shapes.layer_names), -1).astype(np.int16)
            chosen = np.sort(routes[:, routed])
            if chosen.min() >= 0 and chosen.max() < shapes.experts and np.diff(chosen).all():
                return routes
        raise RunError(
            f"{server.name} did not say which experts it chose. Start it with {ROUTES_FLAG} and a MoE back "
            "end that records them, or set rollout.replay_routing=false."
        )
