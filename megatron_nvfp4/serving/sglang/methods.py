"""The recipe as one of SGLang's quantization methods."""

from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import (
    FusedMoEMethodBase,
    LinearMethodBase,
    QuantizationConfig,
)

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.packing.modules import PackedExperts
from megatron_nvfp4.serving.quantization import ConfigParts, LinearParts
from megatron_nvfp4.targets.engine import PLUGIN

# Settings of SGLang's experts that make them more than plain SwiGLU, with their plain values.
_PLAIN_EXPERTS = {
    "activation": "silu",
    "is_gated": True,
    "apply_router_weight_on_input": False,
    "no_combine": False,
    "gemm1_alpha": None,
    "gemm1_clamp_limit": None,
    "swiglu_limit": None,
}


class RecipeConfig(ConfigParts, QuantizationConfig):
    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        return False

    def is_linear_unquantized(self, prefix: str) -> bool:
        return not self.quantized_parts(prefix)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from sglang.srt.layers.linear import LinearBase
        from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
        from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

        if isinstance(layer, LinearBase):
            parts = self.quantized_parts(prefix)
            return RecipeLinear(self, parts) if parts else UnquantizedLinearMethod()
        return RecipeExperts(self) if self.served and isinstance(layer, FusedMoE) else None


class RecipeExperts(FusedMoEMethodBase):
    """BF16 layers too: their activation and combine then round as the trainer's do."""

    def __init__(self, quant_config: RecipeConfig) -> None:
        self.quant_config, self.runner = quant_config, None

    def create_weights(self, layer: Any, num_experts: int, **_: Any) -> None:
        if layer.moe_tp_size > 1:
            raise InputError(
                "Tensor parallelism would split each expert, but a token's scale needs its whole row. "
                "Set --ep-size to the value of --tp-size."
            )
        if layer.num_fused_shared_experts:
            raise InputError(
                "Shared experts have a precision of their own. Add --disable-shared-experts-fusion."
            )
        served = self.quant_config.served
        assert served is not None
        self.experts = PackedExperts(served.plan, served.experts_of(layer.layer_id), num_experts, layer)
        self.quant_config.packed.append(self.experts)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        for setting, plain in _PLAIN_EXPERTS.items():
            if (found := getattr(moe_runner_config, setting)) != plain:
                raise InputError(
                    f"This model's experts have {setting}={found!r}, and the plugin computes plain SwiGLU. "
                    f"Serve it without --quantization {PLUGIN}."
                )
        self.moe_runner_config = moe_runner_config

    def get_moe_runner_backend(self, layer: Any) -> None:
        """None of SGLang's: so it hands over ordinary top-k results, with this rank's numbers."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.experts.refresh()

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

        hidden, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        probs, factor = routes.topk_weights, self.moe_runner_config.routed_scaling_factor
        if hidden.is_cuda and factor not in (None, 1):  # on a CPU, SGLang's models scale the result
            probs = probs * factor
        return StandardCombineInput(hidden_states=self.experts(hidden, routes.topk_ids, probs))


class RecipeLinear(LinearParts, LinearMethodBase):
    pass
