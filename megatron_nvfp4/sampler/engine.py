"""The built-in sampler: a model apart from the trainer's, decoding with a KV cache."""

import math
import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_nvfp4.errors import Diverged, RunError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.weight_names import WeightId
from megatron_nvfp4.numerics.modules import PackedExperts, Value
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.recipe.bitwise import BITWISE_FAMILIES, require_bitwise_family, require_bitwise_plan
from megatron_nvfp4.sampler.bitwise import make_bitwise
from megatron_nvfp4.sampler.drawing import draw
from megatron_nvfp4.sampler.fixed_shapes import FixedShapes, use_our_attention
from megatron_nvfp4.sampler.graphs import Graphs
from megatron_nvfp4.sampler.growing_cache import GrowingCache
from megatron_nvfp4.sampler.model import SamplerModel
from megatron_nvfp4.sampler.types import Request, Sample, SamplingParams


class BuiltInSampler:
    def __init__(
        self,
        config: Any,
        shapes: ModelShapes,
        plan: PrecisionPlan,
        device: torch.device,
        bitwise: bool = False,
    ) -> None:
        if bitwise:
            require_bitwise_family(shapes.model_type)
            require_bitwise_plan(plan)
        self.weights = SamplerModel(config, shapes, plan, device)
        self.cancelled = threading.Event()
        self._device, self._graphs = device, Graphs(device)
        self._version: int | None = None
        self._bitwise = bitwise
        self._fixed_shapes = bitwise or (device.type == "cuda" and shapes.model_type in BITWISE_FAMILIES)
        if self._fixed_shapes:
            use_our_attention(self.weights.model)
        if bitwise:
            make_bitwise(self.weights.model)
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
        decoder = self._decoder(settings.max_new_tokens, max(len(request.prompt) for request in requests))
        # The samples of a group share one pass over their prompt.
        row_of = {prompt: row for row, prompt in enumerate(dict.fromkeys(tuple(r.prompt) for r in requests))}
        rows = [row_of[tuple(request.prompt)] for request in requests]
        logits, ends = decoder.prefill([torch.tensor(prompt) for prompt in row_of], rows)
        routes: list[list[np.ndarray]] = [[] for _ in requests]
        if settings.return_routes:
            chosen = self._last_routes()
            routes = [
                [chosen[ends[row] - len(r.prompt) : ends[row]]] for row, r in zip(rows, requests, strict=True)
            ]
        running = list(range(len(requests)))
        for position in range(settings.max_new_tokens):
            if self.cancelled.is_set():
                raise CancelledError
            tokens, logprobs = draw(logits, draws[:, position], settings.temperature, self._bitwise)
            for index, token, logprob in zip(running, tokens.tolist(), logprobs.tolist(), strict=True):
                if not math.isfinite(logprob):
                    raise Diverged(
                        "The sampler's logits hold NaN or Inf: the model has diverged. Lower optimizer.lr."
                    )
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
                decoder.keep(kept)
                running, tokens, draws = [running[row] for row in kept], tokens[kept], draws[kept]
            logits = decoder.step(tokens)
            if settings.return_routes:
                for index, route in zip(running, self._last_routes(), strict=False):
                    routes[index].append(route[None])
        return [
            replace(sample, routes=np.concatenate(parts)) if parts else sample
            for sample, parts in zip(samples, routes, strict=True)
        ]

    def _decoder(self, max_new_tokens: int, longest_prompt: int) -> FixedShapes | GrowingCache:
        model = self.weights.model
        if self._bitwise:
            model.model.rotary_emb.reach(longest_prompt + max_new_tokens, self._device)
        return FixedShapes(model, max_new_tokens, self._graphs) if self._fixed_shapes else GrowingCache(model)

    def _last_routes(self) -> np.ndarray:
        """[tokens, layers, top k] of the last forward, with zeros for a dense layer."""
        nothing = torch.zeros_like(next(filter(None, self._experts)).last_chosen)
        chosen = [nothing if experts is None else experts.last_chosen for experts in self._experts]
        return torch.stack(chosen, 1).to("cpu", torch.int16).numpy()


def _uniform(seed: int, count: int) -> Tensor:
    return torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
