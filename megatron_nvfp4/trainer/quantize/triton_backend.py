"""The `triton` and `reference` back ends: quantized forwards for Megatron's and TE's linears.

A linear keeps its identity and becomes an instance of a subclass that overrides the product
alone, so parameters, hooks and checkpoint keys stay as they were.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel as tp
from megatron.core.extensions import transformer_engine as te_layers
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor, nn
from torch.nn import functional

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.numerics.experts import expert_block, weighted_swiglu
from megatron_nvfp4.numerics.linear import grouped_linear, linear
from megatron_nvfp4.numerics.quantizer import AmaxReducer
from megatron_nvfp4.recipe import Precision
from megatron_nvfp4.trainer.overrides import extend
from megatron_nvfp4.trainer.quantize.weight_quantizer import amax_over, packed_weights
from megatron_nvfp4.trainer.sites import BuiltLinear, Model, chunks_of, split_of, weights_of

_DEVICE_OF = {"triton": "cuda", "reference": "cpu"}
# Under any of these, Megatron's own forward stays in charge of an expert block.
_SWIGLU_VARIATIONS = (
    "add_bias_linear",
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_fp8_input_store",
    "glu_linear_offset",
    "moe_mlp_glu_interleave_size",
    "moe_apply_probs_on_input",
    "moe_paged_stash",
    "moe_use_grouped_tensor",
    "fine_grained_activation_offloading",
)


class PortableLinear:
    """What the overrides share. On its own terms a linear is plain BF16."""

    numerics = LinearNumerics()
    backend: str | None = None
    bitwise = False

    def single_product(self: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.numerics.weights is None:
            return dense.linear(x, self.weight, bias)
        return linear(x, self.weight, self.numerics, bias=bias, **self.quantized_operands(x))

    def quantized_operands(self: Any, x: Tensor) -> dict[str, Any]:
        if self.backend is not None and x.device.type != _DEVICE_OF[self.backend]:
            raise RunError(
                f"The {self.backend} back end runs on {_DEVICE_OF[self.backend]} tensors, but this input is "
                f"on {x.device}. Move the model there, or apply the recipe with the other back end."
            )
        return {"packed": packed_weights(self, self.numerics), "reduce_input_amax": _input_reducer(self)}


class GroupedProduct(PortableLinear):
    """For TE's grouped linear, and for ours."""

    def forward(self: Any, x: Tensor, tokens_per_expert: list[int] | Tensor) -> tuple[Tensor, Any]:
        counts = _counts(tokens_per_expert, x)
        biases = [getattr(self, f"bias{index}") for index in range(self.num_gemms)] if self.use_bias else None
        bias = torch.stack(biases) if biases and not self.te_return_bias else None
        out = grouped_linear(
            x, weights_of(self), counts, self.numerics, bias=bias, **self.quantized_operands(x)
        )
        return out, biases if self.te_return_bias else None


class _MegatronProduct(PortableLinear):
    """For `ColumnParallelLinear` and `RowParallelLinear`, which keep the rest of their forward."""

    def _forward_impl(
        self: Any, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        if weight is not self.weight:
            raise RunError("A quantized linear was called with a weight that is not its own.")
        if options["sequence_parallel"]:
            input = tp.gather_from_sequence_parallel_region(input, group=self.tp_group)
        elif options["allreduce_dgrad"]:
            input = tp.copy_to_tensor_model_parallel_region(input, group=self.tp_group)
        return self.single_product(input, bias)


class _TEProduct(PortableLinear):
    """For TE's `Linear` and `LayerNormLinear`, which do their own communication."""

    def forward(self: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if hasattr(self, "layer_norm_weight"):
            x = self._normalize(x)
        mode = self.parallel_mode if self.tp_size > 1 else None
        if mode == "column":
            enter = (
                tp.gather_from_sequence_parallel_region
                if self.sequence_parallel
                else tp.copy_to_tensor_model_parallel_region
            )
            x = enter(x, group=self.tp_group)
        bias = self.bias if self.use_bias and not self.te_return_bias else None
        out = self.single_product(x, None if mode == "row" else bias)
        if mode == "row":
            leave = (
                tp.reduce_scatter_to_sequence_parallel_region
                if self.sequence_parallel
                else tp.reduce_from_tensor_model_parallel_region
            )
            out = leave(out, group=self.tp_group)
            out = out if bias is None else out + bias
        return out, self.bias if self.te_return_bias else None

    def _normalize(self: Any, x: Tensor) -> Tensor:
        if self.bitwise:
            return dense.rms_norm(x, self.layer_norm_weight, self.eps, self.zero_centered_gamma)
        gain = self.layer_norm_weight.float() + self.zero_centered_gamma
        if self.normalization == "RMSNorm":
            normal = functional.rms_norm(x.float(), gain.shape, gain, self.eps)
        else:
            normal = functional.layer_norm(
                x.float(), gain.shape, gain, self.layer_norm_bias.float(), self.eps
            )
        return normal.to(self.weight.dtype)


class _FusedExperts:
    """For `TEGroupedMLP` with plain SwiGLU: the block that the built-in sampler runs."""

    def forward(self: Any, x: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        fc1, fc2 = self.linear_fc1, self.linear_fc2
        counts = _counts(tokens_per_expert, x)
        # Hooks (DDP waits for gathered parameters in one) run only when a linear is called.
        if split_of(fc2) or any(part._forward_pre_hooks or part._forward_hooks for part in (fc1, fc2)):
            return fc2(weighted_swiglu(fc1(x, counts)[0], probs), counts)
        packed = (fc1.quantized_operands(x)["packed"], fc2.quantized_operands(x)["packed"])
        weights = (weights_of(fc1), weights_of(fc2))
        return expert_block(x, *weights, counts, probs, fc1.numerics, fc2.numerics, packed=packed), None


def check(site: BuiltLinear) -> None:
    _override_for(site)


def install(
    model: Model, assignments: list[tuple[BuiltLinear, Precision]], backend: str, bitwise: bool
) -> None:
    for site, precision in assignments:
        if precision.quantized or bitwise:
            extend(site.linear, _override_for(site))
            site.linear.numerics, site.linear.backend = precision.numerics, backend
            site.linear.bitwise = bitwise
    for chunk in chunks_of(model):
        for module in chunk.modules():
            if _is_plain_swiglu_block(module) or (bitwise and isinstance(module, TEGroupedMLP)):
                extend(module, _FusedExperts)


def _override_for(site: BuiltLinear) -> type:
    if isinstance(site.linear, tp.ColumnParallelLinear | tp.RowParallelLinear):
        return _MegatronProduct
    if isinstance(site.linear, GroupedProduct):
        return GroupedProduct
    if te_layers.HAVE_TE:
        if isinstance(site.linear, te_layers.TEGroupedLinear):
            return GroupedProduct
        if isinstance(site.linear, te_layers.TELinear | te_layers.TELayerNormColumnParallelLinear):
            return _TEProduct
    raise InputError(
        f"{site.module} of {site.position} is a {type(site.linear).__name__}, which cannot be quantized. "
        "Build it from Megatron's or TransformerEngine's linears, or keep it in BF16 with a rule."
    )


def _is_plain_swiglu_block(module: Any) -> bool:
    if type(module) is not TEGroupedMLP:
        return False
    config = module.config
    variations = [getattr(config, name, None) for name in _SWIGLU_VARIATIONS]
    variations += [config.moe_token_dispatcher_type == "flex", module.activation_recompute]
    return (
        all(isinstance(part, GroupedProduct) for part in (module.linear_fc1, module.linear_fc2))
        and config.gated_linear_unit
        and config.activation_func is functional.silu
        and config.bias_activation_fusion  # the user chose one rounding for the activation
        and not any(variations)
    )


def _input_reducer(module: nn.Module) -> AmaxReducer | None:
    # A row-parallel linear sees part of each row, and the scale must cover all of it.
    split = split_of(module)
    return amax_over(split[1]) if split and split[0] == 1 else None


def _counts(tokens_per_expert: list[int] | Tensor, x: Tensor) -> Tensor:
    return torch.as_tensor(tokens_per_expert).to(x.device, non_blocking=True)
