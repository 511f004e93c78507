"""Samples from SGLang's servers over HTTP. They draw their own random numbers, so seeds go unused."""

import base64
import math
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, wait
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch.distributed as dist

from megatron_nvfp4.engines.http import Server, in_background
from megatron_nvfp4.errors import RunError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.sampler.types import Request, Sample, SamplingParams
from megatron_nvfp4.targets.sglang import ROUTES_FLAG

# Spelled out: a model's own defaults would cut the distribution that the trainer scores.
_WHOLE_DISTRIBUTION = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
}


class SGLangSampler:
    def __init__(self, urls: Sequence[str], timeout: float, shapes: ModelShapes) -> None:
        self._shapes = shapes
        self._servers = [Server("SGLang", url, timeout) for url in urls]
        self.cancelled = threading.Event()

    def generate(self, requests: list[Request], settings: SamplingParams) -> list[Sample]:
        """Each server gets a consecutive part of the step's requests, so a group shares its cached prompt."""
        shares: dict[Server, list[Request]] = {}
        first, total = dist.get_rank() * len(requests), dist.get_world_size() * len(requests)
        for place, request in enumerate(requests, first):
            shares.setdefault(self._servers[place * len(self._servers) // total], []).append(request)
        futures = [
            in_background(partial(_generate, server, batch, settings, self._shapes))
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


def _generate(
    server: Server,
    requests: Sequence[Request],
    settings: SamplingParams,
    shapes: ModelShapes,
) -> list[Sample]:
    sampling = _WHOLE_DISTRIBUTION | {
        "temperature": settings.temperature,
        "max_new_tokens": settings.max_new_tokens,
        "stop_token_ids": sorted(settings.stop_tokens),
    }
    body = {
        "input_ids": [request.prompt for request in requests],
        "sampling_params": sampling,
        "return_logprob": True,
        "return_routed_experts": settings.return_routes,
    }
    answered = server.post("generate", body)
    with server.reading("/generate"):
        answers = [answer["meta_info"] for answer in answered]
        if len(answers) != len(requests):
            raise ValueError(f"it has {len(answers)} responses for {len(requests)} prompts")
        samples = [
            _sample(server, request, answer, settings, shapes.text_config["vocab_size"])
            for request, answer in zip(requests, answers, strict=True)
        ]
        if not settings.return_routes:
            return samples
        routed = sorted({linear.layer or 0 for linear in shapes.linears if linear.routed and not linear.mtp})
        return [
            replace(sample, routes=_routes(server, answer, sample, shapes, routed))
            for sample, answer in zip(samples, answers, strict=True)
        ]


def _routes(
    server: Server, answer: dict[str, Any], sample: Sample, shapes: ModelShapes, routed: list[int]
) -> np.ndarray:
    """A back end that records no routes answers with zeros, so each token's experts must differ."""
    tokens = len(sample.prompt) + len(sample.response) - 1
    flat = np.frombuffer(base64.b64decode(answer.get("routed_experts") or ""), np.int32)
    if flat.size and not flat.size % (tokens * len(shapes.layer_names)):
        routes = flat.reshape(tokens, len(shapes.layer_names), -1)
        chosen = np.sort(routes[:, routed])
        if chosen.min() >= 0 and chosen.max() < shapes.experts and np.diff(chosen).all():
            return routes.astype(np.int16)
    raise RunError(
        f"{server.name} did not say which experts it chose. Start it with {ROUTES_FLAG} and a MoE back end "
        "that records them, or set rollout.replay_routing=false."
    )


def _sample(
    server: Server, request: Request, answer: dict[str, Any], settings: SamplingParams, vocabulary: int
) -> Sample:
    ending, drawn = answer["finish_reason"], answer.get("output_token_logprobs")
    if ending["type"] == "abort" or not drawn:
        raise RunError(f"{server.name} gave up on a request: {ending.get('message')}. See its log.")
    logprobs, tokens = [token[0] for token in drawn], [token[1] for token in drawn]
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise RunError(
                f"{server.name} returned the token {token!r}, and the vocabulary has {vocabulary} tokens. "
                "Start it on an export of this model."
            )
    if len(tokens) != answer.get("completion_tokens", len(tokens)) or len(tokens) > settings.max_new_tokens:
        raise ValueError(f"its {len(tokens)} logprobs are not one for each token of the response")
    if not all(value is not None and math.isfinite(value) for value in logprobs):
        raise RunError(f"{server.name} returned logprobs that are NaN or Inf. See its log.")
    version = str(answer["weight_version"])
    if not version.isdecimal():
        raise RunError(f"{server.name} answered with weight version '{version}'. Was it restarted?")
    return Sample(request.prompt, tokens, logprobs, int(version))
