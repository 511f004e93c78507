"""Runs `decoder` on an engine's modules. No engine is named.

Engines fuse each residual sum into the next norm, and the rotation into their attention, so replacing
single modules would not give the trainer's roundings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron_nvfp4.decoder.forward import Decoder
from megatron_nvfp4.decoder.moe import Projection
from megatron_nvfp4.decoder.parallel import Group, output_projection, shared_out_experts
from megatron_nvfp4.decoder.spec import DecoderSpec
from megatron_nvfp4.decoder.weights import Experts
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.packing.modules import PackedExperts
from megatron_nvfp4.sampler.skeleton import completed_config
from megatron_nvfp4.serving.quantization import LinearParts
from megatron_nvfp4.targets.limits import Setup, require_within_limits


def replace_linears(model: nn.Module, replacement: Callable[[str, Any], nn.Module | None]) -> None:
    """Before any weight is loaded. `replacement` takes a module's path and the module."""
    holders = list(model.named_modules(remove_duplicate=False))
    for path, old in list(model.named_modules()):
        if (new := replacement(path, old)) is not None:
            if isinstance(method := old.quant_method, LinearParts):
                method.quant_config.packed.remove(method.linear)
            for place in (place for place, held in holders if held is old):
                model.set_submodule(place, new)


class EngineForward(ABC):
    def __init__(self, body: Any, shapes: ModelShapes, overrides: Mapping[str, Any], ranks: int) -> None:
        """`overrides` are what flags change in the config, often to turn YaRN on. `ranks` share the heads."""
        if overrides:
            shapes = describe_model(shapes.text_config | dict(overrides))
            require_within_limits(Setup(bitwise=True, shapes=shapes))
        spec = DecoderSpec.of(architecture_of(completed_config(shapes), shapes))
        self.body, self._experts = body, shapes.experts
        self.decoder = Decoder(spec, body, self, ranks)

    def linear(self, module: Any) -> Projection:
        if isinstance(module.quant_method, LinearParts):
            return lambda x: module.quant_method.apply(module, x, module.bias)
        return lambda x: dense.linear(x, module.weight, module.bias)

    def output(self, module: Any) -> Projection:
        own, group = self.linear(module), self.group_of(module)
        return own if group is None else partial(output_projection, own_outputs=own, group=group)

    def experts(self, block: Any) -> Experts:
        experts, group = self.packed_experts(block), self.group_of(block)

        def compute(x: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
            self.note_routes(block, chosen)
            if group is None:
                return experts(x, chosen, probs)
            return shared_out_experts(x, chosen, probs, experts.results, self._experts, group)

        return compute

    @abstractmethod
    def group_of(self, module: Any) -> Group | None:
        """The ranks that share a linear or a block of experts, if there are several."""

    @abstractmethod
    def packed_experts(self, block: Any) -> PackedExperts: ...

    @abstractmethod
    def note_routes(self, block: Any, chosen: Tensor) -> None:
        """For the engine's record of each token's experts."""
