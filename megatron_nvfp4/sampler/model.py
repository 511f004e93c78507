"""transformers' model with its linears held as the sync sends them: packed, or BF16."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.weight_names import WeightId, WeightNames
from megatron_nvfp4.numerics import QuantizedTensor
from megatron_nvfp4.packing.modules import PackedExperts, PackedLinear
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.sampler.skeleton import module_paths, skeleton


class _GatedNorm(nn.RMSNorm):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        normal = nn.functional.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)
        return (normal * nn.functional.silu(gate.float())).to(x.dtype)


class SamplerModel:
    """Starts without weights: all it ever holds comes through `load`."""

    def __init__(self, config: Any, shapes: ModelShapes, plan: PrecisionPlan, device: torch.device) -> None:
        self._names, self.model = WeightNames(shapes), skeleton(config)
        self._paths = module_paths(self.model, shapes)
        with torch.device("meta"):
            self._replace_norms(config.rms_norm_eps)
            self._pack_linears(shapes, plan)
        wide = {self._paths[name] for weight in self._names if weight.float32 for name in weight.parts}
        for path, tensor in self.model.state_dict(keep_vars=True).items():
            if path in wide or path.endswith("indexer.weights_proj.weight"):  # its product is not rounded
                tensor.data = tensor.data.float()
        self.model.to_empty(device=device).requires_grad_(False).tie_weights()
        body = self.model.model
        body.rotary_emb = type(body.rotary_emb)(config).to(device)  # its table is no weight

    def load(self, weight: WeightId, value: Tensor | QuantizedTensor) -> None:
        names = self._names.of(weight)
        if weight.experts is not None:
            experts = self.model.get_submodule(self._paths[names[0].partition(".{expert}")[0]])
            getattr(experts, weight.role.rpartition(".")[2]).load(value, first_matrix=weight.experts.start)
            return
        row = 0
        for name in names:
            path, _, attribute = self._paths[name].rpartition(".")
            module = self.model.get_submodule(path)
            if isinstance(module, PackedLinear) and attribute == "weight":
                assert isinstance(value, QuantizedTensor)
                own = slice(row, row := row + len(module.get_parameter("weight")))
                module.matrices.load(replace(value, codes=value.codes[:, own], scales=value.scales[:, own]))
            else:
                assert isinstance(value, Tensor)
                parameter = getattr(module, attribute)
                rows = value[0] if value.ndim > parameter.ndim else value
                parameter.copy_(rows[row : row + len(parameter)])
                row += len(parameter)

    def _replace_norms(self, eps: float) -> None:
        # One rounding, as in Megatron and in serving engines; transformers' own norm has two.
        # Its zero-centred norms have one already.
        kept = {self._paths[name] for weight in self._names if weight.zero_centered for name in weight.parts}
        for path, module in list(self.model.named_modules()):
            if type(module).__name__.endswith("RMSNorm") and f"{path}.weight" not in kept:
                self.model.set_submodule(path, nn.RMSNorm(module.weight.shape, eps, dtype=torch.bfloat16))
            elif type(module).__name__.endswith("RMSNormGated"):
                self.model.set_submodule(path, _GatedNorm(module.weight.shape, eps, dtype=torch.bfloat16))

    def _pack_linears(self, shapes: ModelShapes, plan: PrecisionPlan) -> None:
        routed = defaultdict(list)
        for linear in shapes.linears:
            if linear.site is None or linear.layer is None or linear.mtp:
                continue
            if linear.routed:
                routed[self._paths[linear.engine_name]].append(linear)
            elif plan.precision(linear.layer, linear.site.module).quantized:
                packed = PackedLinear(plan, [linear], [linear.rows], linear.columns)
                packed.bias = self.model.get_submodule(self._paths[linear.name]).bias
                self.model.set_submodule(self._paths[linear.name], packed)
        for path, linears in routed.items():
            self.model.set_submodule(path, PackedExperts(plan, linears, shapes.experts), strict=True)
