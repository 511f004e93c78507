"""One of transformers' decoder layers, with its linears computed by our numerics in any form."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.models.shapes import Linear, ModelShapes
from megatron_nvfp4.numerics import NVFP4, QuantizedTensor
from megatron_nvfp4.numerics.cache_rows import as_cached
from megatron_nvfp4.numerics.linear import swiglu_linear
from megatron_nvfp4.study.probe.matrices import Matrices, Rounding
from megatron_nvfp4.study.probe.variants import Form, cache_of
from megatron_nvfp4.study.probe.weights import Reader

ATTENTION = "megatron_nvfp4_probe"


def _attend(
    _layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if cache := options["cache_format"]:
        rounded = as_cached(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), cache)
        key, value = (part.transpose(1, 2) for part in rounded)
    # A CPU's BF16 backward pass is several times slower.
    widened = options["in_float32"] or (query.requires_grad and query.is_cpu)
    dtype, copies = torch.float32 if widened else value.dtype, query.shape[1] // key.shape[1]
    keys, values = (part.to(dtype).repeat_interleave(copies, dim=1) for part in (key, value))
    picked = None if mask is None else mask == 0  # by an indexer
    out = nn.functional.scaled_dot_product_attention(
        query.to(dtype), keys, values, picked, is_causal=mask is None, scale=options["scaling"]
    )
    return out.to(value.dtype).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attend)


@dataclass
class _Call:
    """How the layer's modules compute in the call under way, and the experts that its router chose."""

    numerics: dict[str, LinearNumerics] = field(default_factory=dict)
    decoding_steps: int | None = None
    chosen: Tensor | None = None

    def product(
        self,
        matrices: Matrices,
        x: Tensor,
        tokens: Tensor,
        counts: Tensor,
        *,
        probs: Tensor | None = None,
        bias: Tensor | None = None,
        outputs: slice = slice(None),
    ) -> Tensor:
        """Rows of `x` are sorted by expert, and `tokens` holds the place of each in the flattened batch."""
        numerics, packed, reduce_amax = self.numerics.get(matrices.module, LinearNumerics()), None, None
        if numerics.weights:
            whole = matrices.packed(numerics.weights)
            packed = QuantizedTensor(
                whole.codes[:, outputs], whole.scales[:, outputs], whole.amax, whole.format
            )
        inputs, steps = numerics.activations, self.decoding_steps
        if steps and isinstance(inputs, NVFP4) and inputs.scaling == "per_tensor":
            # A sampler's tensor holds one position of each window: those rows share their scale.
            numerics = replace(numerics, activations=replace(inputs, scaling="per_token"))
            groups = torch.repeat_interleave(counts, output_size=len(x)) * steps + tokens % steps

            def reduce_amax(amax: Tensor) -> Tensor:
                return amax.new_zeros(len(counts) * steps).scatter_reduce(0, groups, amax, "amax")[groups]

        weights = [weight[outputs] for weight in matrices.weights]
        return swiglu_linear(x, probs, weights, counts, numerics, bias, packed, reduce_amax)


class _Experts(nn.Module):
    def __init__(self, fc1: Matrices, fc2: Matrices, call: _Call) -> None:
        super().__init__()
        self.fc1, self.fc2, self.call = fc1, fc2, call

    def forward(self, hidden: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        self.call.chosen = chosen
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.fc1.weights))
        tokens = order // chosen.shape[1]
        inner = self.call.product(self.fc1, hidden.index_select(0, tokens), tokens, counts)
        out = self.call.product(self.fc2, inner, tokens, counts, probs=probs.flatten()[order])
        return out.index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(1)


class _Linear(nn.Module):
    """Some rows of a fused matrix."""

    def __init__(self, matrices: Matrices, outputs: slice, bias: Tensor | None, call: _Call) -> None:
        super().__init__()
        self.matrices, self.outputs, self.bias, self.call = matrices, outputs, bias, call

    def forward(self, x: Tensor) -> Tensor:
        if self.matrices.module not in self.call.numerics:
            return nn.functional.linear(x, self.matrices.weights[0][self.outputs], self.bias)
        rows = x.flatten(0, -2)
        tokens, counts = torch.arange(len(rows), device=x.device), torch.tensor([len(rows)], device=x.device)
        bias = None if self.bias is None else self.bias[None]
        out = self.call.product(self.matrices, rows, tokens, counts, bias=bias, outputs=self.outputs)
        return out.unflatten(0, x.shape[:-1])


class Layer:
    """Fills `skeleton`, a layer without weights, from `read`."""

    def __init__(
        self,
        skeleton: nn.Module,
        index: int,
        shapes: ModelShapes,
        paths: dict[str, str],
        read: Reader,
        device: torch.device,
    ) -> None:
        self._module, self._call, self._read, self._device = skeleton, _Call(), read, device
        self._paths, self._prefix = paths, f"model.layers.{index}."
        self._matrices: list[Matrices] = []
        linears = [linear for linear in shapes.linears if linear.layer == index and not linear.mtp]
        self._replace_quantizable([linear for linear in linears if linear.module])
        state = {
            self._path(name): self._tensor(name)
            for linear in linears
            if not linear.module
            for name in (f"{linear.name}.weight", *[f"{linear.name}.bias"] * linear.bias)
        }
        for tensor in shapes.tensors:
            if tensor.layer == index and not tensor.mtp:
                dtype = torch.float32 if tensor.buffer else torch.bfloat16
                state[self._path(tensor.name)] = self._tensor(tensor.name, dtype)
        skeleton.load_state_dict(state, assign=True)
        skeleton.requires_grad_(False)

    def run(
        self, hidden: Tensor, inputs: dict[str, Any], form: Form, sampler: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output for [windows, tokens, hidden]; each token's experts in ascending order; and the tokens
        that an indexer picked for later layers.
        """
        call = self._call
        call.numerics = {module: precision.numerics for module, precision in form}
        call.decoding_steps = hidden.shape[1] if sampler else None
        out = self._module(hidden, **inputs, in_float32=sampler, cache_format=cache_of(form))
        out, picked = out if isinstance(out, tuple) else (out, None)
        return out, None if call.chosen is None else call.chosen.sort().values.short(), picked

    def rounding(self, form: Form) -> Rounding:
        formats = {module: precision.numerics.weights for module, precision in form}
        parts = (
            matrices.rounding(fmt) for matrices in self._matrices if (fmt := formats.get(matrices.module))
        )
        return sum(parts, Rounding())

    def _replace_quantizable(self, linears: list[Linear]) -> None:
        fused = defaultdict(list)
        for linear in linears:
            fused[linear.engine_name, str(linear.module)].append(linear)
        routed = {}
        for (block, module), parts in fused.items():
            weights = [
                torch.cat([self._tensor(f"{part.name_of(expert)}.weight") for part in parts])
                for expert in range(parts[0].copies)
            ]
            self._matrices.append(matrices := Matrices(module, weights))
            if parts[0].routed:
                routed[module] = matrices
                if len(routed) == 2:
                    experts = _Experts(routed["routed_experts.fc1"], routed["routed_experts.fc2"], self._call)
                    self._module.set_submodule(self._path(block), experts, strict=True)
                continue
            row = 0
            for part in parts:
                bias = self._tensor(f"{part.name}.bias") if part.bias else None
                replacement = _Linear(matrices, slice(row, row + part.rows), bias, self._call)
                self._module.set_submodule(self._path(part.name), replacement, strict=True)
                row += part.rows

    def _tensor(self, name: str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return self._read(name).to(self._device, dtype)

    def _path(self, name: str) -> str:
        """From a name in checkpoints to one in transformers' layer."""
        return self._paths[name].removeprefix(self._prefix)
