"""The built-in sampler: a model apart from the trainer's, decoding with a KV cache."""

import inspect
import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from megatron_nvfp4.errors import Diverged, RunError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.weight_names import WeightId
from megatron_nvfp4.numerics.modules import PackedExperts, Value
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.sampler.model import SamplerModel
from megatron_nvfp4.sampler.types import Request, Sample, SamplingParams


class BuiltInSampler:
    def __init__(self, config: Any, shapes: ModelShapes, plan: PrecisionPlan, device: torch.device) -> None:
        self.weights = SamplerModel(config, shapes, plan, device)
        self.cancelled = threading.Event()
        self._device = device
        self._version: int | None = None
        # transformers renamed this argument within the versions that we support.
        arguments = inspect.signature(self.weights.model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        self._experts = [
            next((module for module in layer.modules() if isinstance(module, PackedExperts)), None)
            for layer in self.weights.model.model.layers
        ]

    @torch.no_grad()
    def load(self, weight: WeightId, value: Value) -> None:
        self._version = None
        self.weights.load(weight, value)

    def publish(self, version: int | None) -> None:
        self._version = version

    def generate(self, requests: list[Request], settings: SamplingParams) -> list[Sample]:
        return [
            sample
            for start in range(0, len(requests), settings.batch_size)
            for sample in self._generate_batch(requests[start : start + settings.batch_size], settings)
        ]

    @torch.no_grad()
    def _generate_batch(self, requests: list[Request], settings: SamplingParams) -> list[Sample]:
        if self._version is None:
            raise RunError("The sampler holds no complete set of weights; sync before sampling.")
        samples = [Sample(request.prompt, [], [], self._version) for request in requests]
        # Each sample has its own random numbers, so it does not depend on its batch or on the layout.
        draws = torch.stack([_uniform(request.seed, settings.max_new_tokens) for request in requests]).to(
            self._device
        )
        logits, cache, mask, rows = self._prefill([request.prompt for request in requests])
        routes: list[list[np.ndarray]] = [[] for _ in requests]
        if settings.return_routes:
            chosen = self._last_routes(mask.shape[1])
            routes = [
                [chosen[row, -len(request.prompt) :]] for row, request in zip(rows, requests, strict=True)
            ]
        running = list(range(len(requests)))
        for position in range(settings.max_new_tokens):
            if self.cancelled.is_set():
                raise CancelledError
            tokens, logprobs = _draw(logits, draws[running, position], settings.temperature)
            for index, token, logprob in zip(running, tokens.tolist(), logprobs.tolist(), strict=True):
                samples[index].response.append(token)
                samples[index].logprobs.append(logprob)
            kept = [
                row
                for row, index in enumerate(running)
                if samples[index].response[-1] not in settings.stop_tokens
            ]
            if not kept or position == settings.max_new_tokens - 1:
                break
            if len(kept) < len(running):
                left = torch.tensor(kept, device=self._device)
                cache.batch_select_indices(left)
                running, tokens, mask = [running[row] for row in kept], tokens[left], mask[left]
            mask = torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1)
            logits = self._forward(tokens[:, None], mask, cache)
            if settings.return_routes:
                for index, route in zip(running, self._last_routes(1), strict=True):
                    routes[index].append(route)
        return [
            replace(sample, routes=np.concatenate(parts)) if parts else sample
            for sample, parts in zip(samples, routes, strict=True)
        ]

    def _prefill(self, prompts: list[list[int]]) -> tuple[Tensor, Any, Tensor, list[int]]:
        """The samples of a group share one pass over their prompt. Also gives each one's row in that pass."""
        row_of = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        padded = pad_sequence([torch.tensor(prompt) for prompt in row_of], True, -1, "left").to(self._device)
        mask = padded >= 0
        cache = DynamicCache()
        logits = self._forward(padded.clamp(min=0), mask, cache)
        rows = [row_of[tuple(prompt)] for prompt in prompts]
        cache.batch_select_indices(torch.tensor(rows, device=self._device))
        return logits[rows], cache, mask[rows], rows

    def _last_routes(self, length: int) -> np.ndarray:
        """[rows, length, layers, top k] of the last forward, with zeros for a dense layer."""
        nothing = torch.zeros_like(next(filter(None, self._experts)).last_chosen)
        chosen = [nothing if experts is None else experts.last_chosen for experts in self._experts]
        return torch.stack(chosen, 1).unflatten(0, (-1, length)).to("cpu", torch.int16).numpy()

    def _forward(self, tokens: Tensor, mask: Tensor, cache: Any) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        options = {self._cache_argument: cache, "use_cache": True, "logits_to_keep": 1}
        return self.weights.model(tokens, mask, positions, **options).logits[:, -1]


def _uniform(seed: int, count: int) -> Tensor:
    return torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def _draw(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    if not logits.isfinite().all():
        raise Diverged("The sampler's logits hold NaN or Inf: the model has diverged. Lower optimizer.lr.")
    logprobs = (logits.float() / temperature).log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
