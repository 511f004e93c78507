"""The part of a quantization method that SGLang and vLLM ask for in the same words."""

from typing import Any, Self

import torch
from torch import Tensor

from megatron_nvfp4.models.shapes import Linear
from megatron_nvfp4.packing.modules import PackedExperts, PackedLinear
from megatron_nvfp4.serving.served_model import ServedModel, engine_key
from megatron_nvfp4.targets.engine import PLUGIN


class ConfigParts:
    served: ServedModel | None = None
    """Set just before the model is built. A draft model has none, and stays as the engine builds it."""
    packed: list[PackedExperts | PackedLinear]
    """Those of the model that is being built."""

    def serve(self, served: ServedModel) -> None:
        self.served, self.packed = served, []

    @classmethod
    def get_name(cls) -> str:
        return PLUGIN

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, **_: Any) -> str | None:
        return PLUGIN if user_quant == PLUGIN else None

    def quantized_parts(self, prefix: str) -> list[Linear]:
        parts = self.served.modules.get(engine_key(prefix), []) if self.served else []
        return parts if self.served and parts and self.served.numerics(parts[0]).weights else []


class LinearParts:
    def __init__(self, quant_config: ConfigParts, parts: list[Linear]) -> None:
        self.quant_config, self._parts = quant_config, parts

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **__: Any
    ) -> None:
        served = self.quant_config.served
        assert served is not None
        self.linear = PackedLinear(
            served.plan, self._parts, output_partition_sizes, input_size_per_partition, layer
        )
        self.quant_config.packed.append(self.linear)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.linear.refresh()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linear(x, bias)
