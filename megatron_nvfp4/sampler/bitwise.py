"""Runs `decoder` on the modules of transformers' model, which keep their places and their weights."""

from typing import Any

from torch import Tensor

from megatron_nvfp4.decoder.attention import Batch
from megatron_nvfp4.decoder.forward import Decoder
from megatron_nvfp4.decoder.moe import Projection
from megatron_nvfp4.decoder.spec import DecoderSpec
from megatron_nvfp4.decoder.weights import Experts
from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.packing.modules import PackedLinear


class BitwiseForward:
    def __init__(self, model: Any, spec: DecoderSpec) -> None:
        self._model, self._decoder = model, Decoder(spec, model.model, self)

    def __call__(self, tokens: Tensor, batch: Batch, wanted: Tensor | None) -> Tensor:
        hidden = self._decoder.hidden_states(self._model.model.embed_tokens(tokens), batch)
        return self._decoder.logits(hidden if wanted is None else hidden[wanted], self._model.lm_head.weight)

    def linear(self, module: Any) -> Projection:
        return module if isinstance(module, PackedLinear) else lambda x: _linear(module, x)

    output = linear

    def experts(self, block: Any) -> Experts:
        return block.experts


def _linear(module: Any, x: Tensor) -> Tensor:
    return dense.linear(x, module.weight, module.bias)
