"""Sends Megatron's gated delta layers through `decoder`.

Megatron's own forward stays in charge. Under context parallelism it trades tokens for heads, so that a rank
has whole sequences and no sum is split.
"""

from functools import partial
from inspect import signature
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from megatron_nvfp4.decoder.gated_delta import DeltaHeads, DeltaWeights, gated_delta
from megatron_nvfp4.numerics.bitwise.autograd import with_gradient_of
from megatron_nvfp4.numerics.bitwise.gated_delta import gated_norm
from megatron_nvfp4.trainer.bitwise.batch import refuse_extra_inputs, whole_batch
from megatron_nvfp4.trainer.bitwise.delta_check import require_cpu_values
from megatron_nvfp4.trainer.overrides import extend
from megatron_nvfp4.trainer.sites import BuiltLinear, Model, layers_of

_PREPARED_FROM = ["self", "qkvzba", "batch", "seq_len", "cp_size", "cp_group", "cu_seqlens_q"]


def is_gated_delta(module: object) -> bool:
    return _megatron_class(module) is not None


def has_known_steps(module: Any) -> bool:
    """Older Megatrons divide this layer's forward otherwise, or not at all."""
    prepare = getattr(_megatron_class(module), "pre_gated_delta_rule", None)
    known = prepare is not None and list(signature(prepare).parameters) == _PREPARED_FROM
    return known and hasattr(module, "_get_feat_dim_split")


def _megatron_class(module: object) -> type | None:
    """By name, so that other models need not import its kernels."""
    bases = reversed(type(module).__mro__)
    return next((base for base in bases if base.__name__ == "GatedDeltaNet"), None)


def delta_linears(model: Model) -> list[BuiltLinear]:
    """No recipe names them, so they are always BF16."""
    return [
        BuiltLinear(position, name, getattr(layer.self_attention, name))
        for position, layer in layers_of(model)
        if is_gated_delta(layer.self_attention)
        for name in ("in_proj", "out_proj")
    ]


def install_gated_delta(layer: Any) -> None:
    extend(layer, _GatedDelta)
    extend(layer.out_norm, _GatedNorm)
    # Past `nn.Module`, since TransformerEngine's rule is a submodule and must stay the one that it is.
    vars(layer).update(ordinary_rule=layer.gated_delta_rule, gated_delta_rule=_already_applied)


class _GatedDelta:
    def forward(self: Any, *args: Any, **more: Any) -> Any:
        refuse_extra_inputs(more.get("inference_context"), more.get("inference_params"))
        return super().forward(*args, **more)  # type: ignore[misc]

    def pre_gated_delta_rule(
        self: Any, projected: Tensor, count: int, length: int, ranks: int, group: Any,
        edges: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        """Applies the rule too, and gives its result in place of the values."""
        from megatron.core.ssm.gated_delta_net import get_parameter_local_cp

        lengths = [length] if edges is None else [end - start for start, end in pairwise(edges.tolist())]
        batch, sizes = whole_batch(lengths, count, projected.device), self._get_feat_dim_split(ranks)
        heads = DeltaHeads(self.key_head_dim, self.value_head_dim, self.num_value_heads // self.num_key_heads)
        if projected.is_cuda:
            require_cpu_values(heads, self.conv_kernel_dim, projected.device)
        own = partial(get_parameter_local_cp, dim=0, cp_group=group)
        sections = list(self.in_proj_split_sections[:3])

        def exact(projected: Tensor, taps: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
            x, _, write, forget = projected.flatten(0, 1).split(sizes, 1)
            weights = DeltaWeights(own(taps, split_sections=sections), own(log_rate), own(bias))
            mixed = gated_delta(x, write, forget, weights, heads, batch, 0)
            return mixed.unflatten(0, (length, count)).transpose(0, 1)

        def ordinary(projected: Tensor, taps: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
            weights = {"layer.conv1d.weight": taps, "layer.A_log": log_rate, "layer.dt_bias": bias}
            return functional_call(_Ordinary(self), weights, (projected, count, length, ranks, group, edges))

        mixed = with_gradient_of(ordinary, exact, projected, self.conv1d.weight, self.A_log, self.dt_bias)
        gate = projected.split(sizes, 2)[1].unflatten(2, (-1, self.value_head_dim)).transpose(0, 1)
        return None, None, mixed, gate, None, None

    def _apply_gated_norm(self: Any, x: Tensor, gate: Tensor) -> Tensor:
        """Both are [count, length, heads, width], and lie in memory by position."""
        rows = (tensor.transpose(0, 1).flatten(0, 1) for tensor in (x, gate))
        return self.out_norm(*rows).unflatten(0, (-1, len(x))).transpose(0, 1)


def _already_applied(v: Tensor, **_: Any) -> tuple[Tensor, None]:
    return v, None


class _Ordinary(nn.Module):
    """Megatron's convolution and rule as a module, so that a backward can put its own weights into it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *inputs: Any) -> Tensor:
        prepare = super(_GatedDelta, self.layer).pre_gated_delta_rule  # type: ignore[misc]
        q, k, v, _, beta, g = prepare(*inputs)
        options = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": False}
        return self.layer.ordinary_rule(q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=inputs[-1], **options)[0]


class _GatedNorm:
    def forward(self: Any, x: Tensor, gate: Tensor) -> Tensor:
        """Megatron stores this gain less one. Samplers hold the sum, as the sync rounds it."""
        return gated_norm(x, gate, (self.weight.float() + 1).bfloat16(), self.eps)
