"""DeepSeek's choice of experts, for the configs in which Megatron's router would make another."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_nvfp4.models.architecture import Architecture


def with_exact_router(layer: Any, model: Architecture, config: Any) -> Any:
    """Megatron scores a group by topk / group_topk experts, and normalises sigmoids if it takes several."""
    topk, groups = config.moe_router_topk, config.moe_router_group_topk
    other_groups = groups and topk // groups != model.group_score_experts
    other_weights = config.moe_router_score_function == "sigmoid" and model.normalizes_weights != (topk > 1)
    parts: Any = getattr(mlp := layer.submodules.mlp, "keywords", {}).get("submodules")
    if not ((other_groups or other_weights) and hasattr(parts, "router")):
        return layer
    mlp = partial(mlp, submodules=replace(parts, router=partial(_Router, model)))
    return replace(layer, submodules=replace(layer.submodules, mlp=mlp))


class _Router(TopKRouter):
    def __init__(self, model: Architecture, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._group_score_experts, self.normalizes = model.group_score_experts, model.normalizes_weights

    def routing(self, logits: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """[tokens, experts]: each expert's weight, and whether it was chosen."""
        logits, config = logits.flatten(0, -2).float(), self.config
        scores = logits.sigmoid() if self.score_function == "sigmoid" else logits.softmax(-1)
        merits = scores if self.expert_bias is None else scores + self.expert_bias
        choice = (merits, self.topk, config.moe_router_num_groups, config.moe_router_group_topk)
        replay = self.router_replay
        _, chosen = replay.get_replay_topk(*choice, self._choose) if replay else self._choose(*choice)
        weights = scores.gather(1, chosen)
        if self.normalizes:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * (config.moe_router_topk_scaling_factor or 1)
        taken = torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen, True)
        return torch.zeros_like(scores).scatter(1, chosen, weights), taken

    def _choose(self, merits: Tensor, topk: int, num_groups: int | None, group_topk: int) -> Any:
        if num_groups:
            grouped = merits.unflatten(1, (num_groups, -1))
            best = grouped.topk(self._group_score_experts).values.sum(-1).topk(group_topk).indices
            closed = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
            merits = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        return merits.topk(topk)
