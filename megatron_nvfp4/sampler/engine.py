"""The built-in sampler: a model apart from the trainer's, decoding with a KV cache."""

import math
import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_nvfp4.decoder.spec import DecoderSpec
from megatron_nvfp4.errors import Diverged, RunError
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.weight_names import WeightId
from megatron_nvfp4.numerics import QuantizedTensor
from megatron_nvfp4.packing.modules import PackedExperts
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.sampler.bitwise import BitwiseForward
from megatron_nvfp4.sampler.drawing import draw
from megatron_nvfp4.sampler.fixed_shapes import FixedShapes, Forward, transformers_forward
from megatron_nvfp4.sampler.graphs import Graphs
from megatron_nvfp4.sampler.growing_cache import GrowingCache
from megatron_nvfp4.sampler.model import SamplerModel
from megatron_nvfp4.sampler.types import Request, Sample, SamplingParams
from megatron_nvfp4.targets.limits import Setup, require_within_limits

# Those whose forward in transformers is known to fit into a CUDA graph.
_FIXED_SHAPE_FAMILIES = ("qwen3_moe", "qwen2_moe", "granitemoe")


class BuiltInSampler:
    def __init__(
        self,
        config: Any,
        shapes: ModelShapes,
        plan: PrecisionPlan,
        device: torch.device,
        bitwise: bool = False,
    ) -> None:
        require_within_limits(Setup(plan=plan, shapes=shapes, bitwise=bitwise))
        self.weights = SamplerModel(config, shapes, plan, device)
        self.cancelled = threading.Event()
        # transformers' own attention would have cuDNN build a plan for each new token.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._device, self._cache_formats = device, plan.cache_formats
        self._graphs = Graphs(device, bitwise or shapes.model_type in _FIXED_SHAPE_FAMILIES)
        self._version: int | None = None
        self._bitwise = bitwise
        self._forward: Forward | None = None
        if bitwise:
            self._forward = BitwiseForward(
                self.weights.model, DecoderSpec.of(architecture_of(config, shapes))
            )
        elif self._graphs.usable or plan.cache_formats:
            self._forward = transformers_forward(self.weights.model)
        self._chosen: dict[int, Tensor] = {}
        for index, layer in enumerate(self.weights.model.model.layers):
            for module in layer.modules():
                if isinstance(module, PackedExperts):
                    module.register_forward_pre_hook(partial(_note_choice, self._chosen, index))

    @torch.no_grad()
    def load(self, weight: WeightId, value: Tensor | QuantizedTensor) -> None:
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
        decoder = self._decoder(settings.max_new_tokens)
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

    def _decoder(self, max_new_tokens: int) -> FixedShapes | GrowingCache:
        if self._forward is None:
            return GrowingCache(self.weights.model)
        return FixedShapes(self._forward, max_new_tokens, self._graphs, self._cache_formats)

    def _last_routes(self) -> np.ndarray:
        """[tokens, layers, top k] of the last forward, with zeros for a dense layer."""
        nothing = torch.zeros_like(next(iter(self._chosen.values())))
        chosen = [self._chosen.get(index, nothing) for index in range(len(self.weights.model.model.layers))]
        return torch.stack(chosen, 1).to("cpu", torch.int16).numpy()


def _note_choice(chosen: dict[int, Tensor], layer: int, _: PackedExperts, inputs: tuple[Tensor, ...]) -> None:
    chosen[layer] = inputs[1]


def _uniform(seed: int, count: int) -> Tensor:
    return torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
