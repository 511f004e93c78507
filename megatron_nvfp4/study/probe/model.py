"""A model that is never whole in memory: its embedding, each layer and its head are read when asked for."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.weight_names import WeightNames
from megatron_nvfp4.sampler.skeleton import module_paths, skeleton
from megatron_nvfp4.study.probe.layer import ATTENTION, Layer
from megatron_nvfp4.study.probe.variants import UNQUANTIZED, Form
from megatron_nvfp4.study.probe.weights import Reader

# Fixed, because per-tensor scales make the figures depend on it.
BATCH_WINDOWS = 4


@dataclass(frozen=True)
class State:
    """What leaves a layer, on the host: [windows, tokens, hidden], and each token's experts if it routes."""

    hidden: Tensor
    chosen: Tensor | None = None
    picked: Tensor | None = None
    """The tokens that each token attends to, where later layers may reuse an indexer's choice."""


class LayeredModel:
    def __init__(self, config: Any, shapes: ModelShapes, read: Reader, device: torch.device) -> None:
        self._config, self._shapes, self._read, self.device = config, shapes, read, device
        self.depth = len(shapes.layer_names)
        whole = skeleton(config)
        self._skeleton, self._paths = whole.model, module_paths(whole, shapes)
        self._skeleton.config._attn_implementation = ATTENTION
        self._rotary = type(self._skeleton.rotary_emb)(config).to(device)
        self._names = {weight.id.role: next(iter(weight.parts)) for weight in WeightNames(shapes)}

    def embed(self, windows: Tensor) -> State:
        rows = self._read(self._names["embedding"])[windows].bfloat16()
        return State(rows * getattr(self._config, "embedding_multiplier", 1))

    def layer(self, index: int) -> Layer:
        empty = deepcopy(self._skeleton.layers[index])
        return Layer(empty, index, self._shapes, self._paths, self._read, self.device)

    def forward(self, layer: Layer, before: State, form: Form = UNQUANTIZED, sampler: bool = False) -> State:
        results = [
            [None if part is None else part.cpu() for part in layer.run(batch, inputs, form, sampler)]
            for batch, inputs in self._batches(before, sampler)
        ]
        joined: list[Any] = [
            None if parts[0] is None else torch.cat(parts) for parts in zip(*results, strict=True)
        ]
        return State(*joined)

    def backward(self, layer: Layer, before: State, gradient: Tensor) -> Tensor:
        """Carries a gradient from the BF16 layer's output to its input."""
        gradients = []
        for (batch, inputs), above in zip(
            self._batches(before, False), gradient.split(BATCH_WINDOWS), strict=True
        ):
            x = batch.detach().requires_grad_()
            out, *_ = layer.run(x, inputs, UNQUANTIZED, False)
            gradients.append(torch.autograd.grad(out, x, above.to(self.device))[0].cpu())
        return torch.cat(gradients)

    def head(self) -> Callable[[Tensor], Tensor]:
        """From the last layer's rows to logits, which stay in float32 so that their rounding adds nothing."""
        norm = deepcopy(self._skeleton.norm)
        norm.load_state_dict({"weight": self._read(self._names["final_norm"]).bfloat16()}, assign=True)
        norm.to(self.device).requires_grad_(False)
        weight = self._read(self._names.get("head", self._names["embedding"]))
        weight, divisor = (
            weight.to(self.device).bfloat16().float(),
            getattr(self._config, "logits_scaling", 1),
        )
        return lambda rows: (norm(rows.to(self.device)).float() / divisor) @ weight.T

    def _batches(self, state: State, sampler: bool) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Each with the other inputs that transformers' model would give a layer."""
        # Float32 tables leave the rotated queries and keys in float32.
        like = torch.empty(0, dtype=torch.float32 if sampler else torch.bfloat16, device=self.device)
        positions = torch.arange(state.hidden.shape[1], device=self.device)[None]
        if hasattr(self._rotary, "mrope_section"):  # time, height and width, which are equal for text
            positions = positions.expand(3, -1, -1)
        for start in range(0, len(state.hidden), BATCH_WINDOWS):
            batch = state.hidden[start : start + BATCH_WINDOWS].to(self.device)
            inputs = {"position_embeddings": self._rotary(like, positions), "attention_mask": None}
            if hasattr(self._config, "index_topk"):
                inputs["attention_mask"] = _indexer_mask(self._skeleton.config, batch)
            if state.picked is not None:
                inputs["prev_topk_indices"] = state.picked[start : start + BATCH_WINDOWS].to(self.device)
            yield batch, inputs


def _indexer_mask(config: Any, batch: Tensor) -> Tensor:
    from transformers import masking_utils

    if not hasattr(masking_utils, "create_compression_mask"):
        raise InputError("Probing sparse attention needs a newer transformers. Install version 5.27.")
    return masking_utils.create_compression_mask(config, batch, None)
