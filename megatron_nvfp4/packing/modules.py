"""Modules that hold packed weights and compute with the trainer's kernels, for every sampler."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.models.planning import precision_of
from megatron_nvfp4.models.shapes import Linear
from megatron_nvfp4.numerics.linear import packed_linear
from megatron_nvfp4.numerics.quantizer import QuantizedTensor
from megatron_nvfp4.numerics.routing import expert_results, routed_experts
from megatron_nvfp4.packing.modelopt import amax_of, stored_fields
from megatron_nvfp4.recipe import PrecisionPlan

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
            self._field("amax").copy_(amax_of(outer, fmt.ceiling))

    def load(self, value: QuantizedTensor | Tensor, first_matrix: int = 0) -> None:
        """Copies in what `operand` is to give. It comes with its amax, so no `refresh` may follow."""
        own, matrices = self.operand(), slice(first_matrix, first_matrix + value.shape[0])
        if getattr(value, "format", None) != self.numerics.weights:
            raise RunError("The sampler was sent a weight in another format than its plan gives it.")
        if isinstance(own, Tensor) and isinstance(value, Tensor):
            own[matrices] = value
        elif isinstance(own, QuantizedTensor) and isinstance(value, QuantizedTensor):
            own.codes[matrices], own.scales[matrices] = value.codes, value.scales
            if own.amax is not None and value.amax is not None:
                own.amax[matrices] = value.amax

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


class PackedExperts(nn.Module):
    """A rank's share of one layer's routed experts, packed or in BF16.

    The parameters are `owner`'s, since an engine looks for them in its own layer, or else this module's.
    """

    def __init__(
        self, plan: PrecisionPlan, linears: Sequence[Linear], experts: int, owner: nn.Module | None = None
    ) -> None:
        super().__init__()

        def stack(module: str, prefix: str) -> PackedMatrices:
            parts = [linear for linear in linears if linear.module == module]
            rows, numerics = [part.rows for part in parts], precision_of(plan, parts[0]).numerics
            return PackedMatrices(owner or self, prefix, numerics, experts, rows, parts[0].columns)

        self.fc1, self.fc2 = (stack(module, prefix) for module, prefix in EXPERT_STACKS.items())

    def refresh(self) -> None:
        self.fc1.refresh()
        self.fc2.refresh()

    def forward(self, hidden: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        """`chosen` numbers this rank's experts from 0, and has -1 for another rank's."""
        if not len(hidden):
            return hidden
        formats = self.fc1.numerics.activations, self.fc2.numerics.activations
        return routed_experts(hidden, chosen, probs, self.fc1.operand(), self.fc2.operand(), *formats)

    def results(self, hidden: Tensor, chosen: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Those of each choice, not yet added, as `expert_results` gives them."""
        formats = self.fc1.numerics.activations, self.fc2.numerics.activations
        return expert_results(hidden, chosen, probs, self.fc1.operand(), self.fc2.operand(), *formats)


class PackedLinear(nn.Module):
    """A rank's share of a quantized dense linear, which may join several of the trainer's matrices."""

    bias: Tensor | None

    def __init__(
        self,
        plan: PrecisionPlan,
        parts: Sequence[Linear],
        sizes: Sequence[int],
        columns: int,
        owner: nn.Module | None = None,
    ) -> None:
        """`sizes` are the rows on this rank, for each part or in an engine's own runs."""
        super().__init__()
        whole = sum(part.rows for part in parts)
        rows = sizes if len(sizes) == len(parts) else [part.rows * sum(sizes) // whole for part in parts]
        numerics = precision_of(plan, parts[0]).numerics
        self.matrices = PackedMatrices(owner or self, "", numerics, None, rows, columns)
        self.register_parameter("bias", None)
        runs = [list(run) for _, run in groupby(range(len(parts)), lambda index: parts[index].megatron_path)]
        self._runs = [range(run[0], run[-1] + 1) for run in runs]
        self._rows = [slice(sum(rows[: run.start]), sum(rows[: run.stop])) for run in self._runs]

    def refresh(self) -> None:
        self.matrices.refresh()

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """An engine holds the bias itself, and passes it."""
        tokens, bias = x.reshape(-1, x.shape[-1]), self.bias if bias is None else bias
        counts = torch.full((1,), len(tokens), device=x.device)
        outputs = [
            packed_linear(
                tokens,
                self.matrices.operand(parts),
                counts,
                self.matrices.numerics.activations,
                None if bias is None else bias.detach()[None, rows],
            )
            for parts, rows in zip(self._runs, self._rows, strict=True)
        ]
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return out.view(*x.shape[:-1], out.shape[1])
