"""A model that is never whole in memory: its embedding, each layer and its head are read when asked for."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.models.shapes import ModelShapes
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


class LayeredModel:
    def __init__(self, config: Any, shapes: ModelShapes, read: Reader, device: torch.device) -> None:
        self._config, self._shapes, self._read, self.device = config, shapes, read, device
        self.depth = len(shapes.layer_names)
        whole = skeleton(config)
        self._skeleton, self._paths = whole.model, module_paths(whole, shapes)
        self._skeleton.config._attn_implementation = ATTENTION
        self._rotary = type(self._skeleton.rotary_emb)(config).to(device)

    def embed(self, windows: Tensor) -> State:
        rows = self._read("model.embed_tokens.weight")[windows].bfloat16()
        return State(rows * getattr(self._config, "embedding_multiplier", 1))

    def layer(self, index: int) -> Layer:
        empty = deepcopy(self._skeleton.layers[index])
        return Layer(empty, index, self._shapes, self._paths, self._read, self.device)

    def forward(self, layer: Layer, hidden: Tensor, form: Form = UNQUANTIZED, sampler: bool = False) -> State:
        outputs, choices = [], []
        for batch in hidden.split(BATCH_WINDOWS):
            out, chosen = layer.run(batch.to(self.device), self._rotation(batch, sampler), form, sampler)
            outputs.append(out.cpu())
            choices += [] if chosen is None else [chosen.cpu()]
        return State(torch.cat(outputs), torch.cat(choices) if choices else None)

    def backward(self, layer: Layer, hidden: Tensor, gradient: Tensor) -> Tensor:
        """Carries a gradient from the BF16 layer's output to its input, `hidden`."""
        gradients = []
        for batch, above in zip(hidden.split(BATCH_WINDOWS), gradient.split(BATCH_WINDOWS), strict=True):
            x = batch.to(self.device).detach().requires_grad_()
            out, _ = layer.run(x, self._rotation(batch, False), UNQUANTIZED, False)
            gradients.append(torch.autograd.grad(out, x, above.to(self.device))[0].cpu())
        return torch.cat(gradients)

    def head(self) -> Callable[[Tensor], Tensor]:
        """From the last layer's rows to logits, which stay in float32 so that their rounding adds nothing."""
        norm = deepcopy(self._skeleton.norm)
        norm.load_state_dict({"weight": self._read("model.norm.weight").bfloat16()}, assign=True)
        norm.to(self.device).requires_grad_(False)
        tied = all(linear.name != "lm_head" for linear in self._shapes.linears)
        weight = self._read("model.embed_tokens.weight" if tied else "lm_head.weight")
        weight, divisor = (
            weight.to(self.device).bfloat16().float(),
            getattr(self._config, "logits_scaling", 1),
        )
        return lambda rows: (norm(rows.to(self.device)).float() / divisor) @ weight.T

    def _rotation(self, batch: Tensor, sampler: bool) -> Any:
        """Float32 tables leave the rotated queries and keys in float32."""
        like = torch.empty(0, dtype=torch.float32 if sampler else torch.bfloat16, device=self.device)
        return self._rotary(like, torch.arange(batch.shape[1], device=self.device)[None])
