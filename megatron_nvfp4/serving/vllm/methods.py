"""The recipe as one of vLLM's quantization methods."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.models.utils import extract_layer_index

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import Linear
from megatron_nvfp4.packing.modules import PackedExperts
from megatron_nvfp4.serving.quantization import ConfigParts, LinearParts
from megatron_nvfp4.targets.engine import PLUGIN


class RecipeConfig(ConfigParts, QuantizationConfig):
    after_loading: Callable[[], None]

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if self.served is None:
            raise InputError(f"--quantization {PLUGIN} cannot run with this --load-format. Leave that out.")
        if isinstance(layer, LinearBase):
            parts = self.quantized_parts(prefix)
            return RecipeLinear(self, parts) if parts else UnquantizedLinearMethod()
        if isinstance(layer, RoutedExperts):
            return RecipeExperts(layer.moe_config, self, self.served.experts_of(extract_layer_index(prefix)))
        return None


class RecipeLinear(LinearParts, LinearMethodBase):
    pass


class RecipeExperts(FusedMoEMethodBase):
    """BF16 layers too: their activation and combine then round as the trainer's do."""

    def __init__(self, moe: Any, config: RecipeConfig, linears: list[Linear]) -> None:
        super().__init__(moe)
        self._config, self._linears = config, linears

    def create_weights(self, layer: Any, num_experts: int, **_: Any) -> None:
        if self.moe.tp_size > 1:
            raise InputError(
                "Tensor parallelism would split each expert, but a token's scale needs its whole row. "
                "Add --enable-expert-parallel."
            )
        extras = layer.swiglu_limit, layer.apply_router_weight_on_input, layer.activation.value != "silu"
        if any(extras) or layer.expert_map_manager.num_fused_shared_experts:
            raise InputError(
                "The plugin computes plain SwiGLU experts, apart from any shared ones, and this model has "
                f"others. Serve it without --quantization {PLUGIN}."
            )
        assert self._config.served is not None
        self.experts = PackedExperts(self._config.served.plan, self._linears, num_experts, layer)
        self._config.packed.append(self.experts)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """None of vLLM's kernels runs."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self._config.after_loading()
        self.experts.refresh()

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        chosen = topk_ids.long()
        if layer.expert_map is not None:
            chosen = layer.expert_map[chosen].masked_fill(chosen < 0, -1)
        return self.experts(x, chosen, topk_weights)
