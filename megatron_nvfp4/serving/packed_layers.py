"""Gives an engine's layers packed parameters, and computes with the trainer's kernels. No engine is named."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.models.shapes import Linear
from megatron_nvfp4.numerics import matmul
from megatron_nvfp4.numerics.quantizer import QuantizedTensor
from megatron_nvfp4.numerics.routing import routed_experts
from megatron_nvfp4.packing.modelopt import outer_scale, stored_fields
from megatron_nvfp4.serving.served_model import ServedModel

EXPERT_STACKS = {"routed_experts.fc1": "w13_", "routed_experts.fc2": "w2_"}


class PackedMatrices:
    """A checkpoint's fields as parameters of `layer`, under the names that ModelOpt's methods use.

    `rows` has an entry for each of the checkpoint's tensors that are joined here. `experts` is None for
    a dense linear.
    """

    def __init__(
        self,
        layer: nn.Module,
        prefix: str,
        numerics: LinearNumerics,
        experts: int | None,
        rows: Sequence[int],
        columns: int,
    ) -> None:
        self._layer, self._prefix, self._rows, self.numerics = layer, prefix, rows, numerics
        leading = () if experts is None else (experts,)
        for field, (dtype, shape) in stored_fields((sum(rows), columns), numerics.weights).items():
            data = torch.zeros(*leading, *(shape or [len(rows)]), dtype=dtype)
            layer.register_parameter(prefix + field, nn.Parameter(data, requires_grad=False))
        if numerics.weights is not None and numerics.weights.has_outer_scale:
            amax = torch.zeros(len(rows), experts or 1, dtype=torch.float32)
            layer.register_buffer(f"{prefix}amax", amax, persistent=False)

    def refresh(self) -> None:
        """Finds the amax that gave each outer scale. In place, since CUDA graphs hold the address."""
        fmt = self.numerics.weights
        if fmt is not None and fmt.has_outer_scale:
            outer = self._field("weight_scale_2").view(-1, len(self._rows)).T
            product = outer * fmt.ceiling
            rounded = product.bfloat16().float()  # an amax is one of the BF16 weights
            ceiling = torch.full_like(outer, fmt.ceiling)
            self._field("amax").copy_(torch.where(outer_scale(rounded, ceiling) == outer, rounded, product))

    def operand(self, parts: range | None = None) -> QuantizedTensor | Tensor:
        """A stack, of all parts or of those that were quantized as one matrix."""
        parts, fmt = parts or range(len(self._rows)), self.numerics.weights
        rows = slice(sum(self._rows[: parts.start]), sum(self._rows[: parts.stop]))

        def stack(field: str) -> Tensor:
            data = self._field(field)
            return data if data.ndim == 3 else data[None, rows]

        if fmt is None:
            return stack("weight")
        codes, scales = (stack(field).view(torch.uint8) for field in ("weight", "weight_scale"))
        amax = self._field("amax")[parts.start] if fmt.has_outer_scale else None
        return QuantizedTensor(codes, scales, amax, fmt)

    def _field(self, field: str) -> Tensor:
        return getattr(self._layer, self._prefix + field).detach()


class ServedExperts:
    """A rank's share of one layer's routed experts, packed or in BF16."""

    def __init__(
        self, layer: nn.Module, served: ServedModel, linears: Sequence[Linear], experts: int
    ) -> None:
        self._stacks = []
        for module, prefix in EXPERT_STACKS.items():
            parts = [linear for linear in linears if linear.module == module]
            rows, numerics = [part.rows for part in parts], served.numerics(parts[0])
            self._stacks.append(PackedMatrices(layer, prefix, numerics, experts, rows, parts[0].columns))

    def refresh(self) -> None:
        for stack in self._stacks:
            stack.refresh()

    def __call__(self, hidden: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        """`chosen` numbers this rank's experts from 0, and has -1 for another rank's."""
        if not len(hidden):
            return hidden
        fc1, fc2 = self._stacks
        formats = fc1.numerics.activations, fc2.numerics.activations
        return routed_experts(hidden, chosen, probs, fc1.operand(), fc2.operand(), *formats)


class ServedLinear:
    """A rank's share of a quantized dense linear, which may join several of the trainer's matrices."""

    def __init__(
        self,
        layer: nn.Module,
        served: ServedModel,
        parts: Sequence[Linear],
        sizes: Sequence[int],
        columns: int,
    ) -> None:
        """`sizes` are the engine's: its rows on this rank, for each part or in runs of its own."""
        whole = sum(part.rows for part in parts)
        rows = sizes if len(sizes) == len(parts) else [part.rows * sum(sizes) // whole for part in parts]
        self._stack = PackedMatrices(layer, "", served.numerics(parts[0]), None, rows, columns)
        runs = [list(run) for _, run in groupby(range(len(parts)), lambda index: parts[index].megatron_path)]
        self._matrices = [range(run[0], run[-1] + 1) for run in runs]
        self._rows = [slice(sum(rows[: run.start]), sum(rows[: run.stop])) for run in self._matrices]

    def refresh(self) -> None:
        self._stack.refresh()

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        counts = torch.full((1,), len(tokens), device=x.device)
        outputs = [
            matmul.forward_product(
                tokens,
                None,
                self._stack.operand(parts),
                counts,
                self._stack.numerics.activations,
                None if bias is None else bias.detach()[None, rows],
            )[0]
            for parts, rows in zip(self._matrices, self._rows, strict=True)
        ]
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return out.view(*x.shape[:-1], out.shape[1])
