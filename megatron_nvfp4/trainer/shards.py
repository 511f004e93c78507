"""Which part of which weight this rank holds, and how shards relate to the canonical form."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.weight_names import MEGATRON_ROLES, WeightId
from megatron_nvfp4.trainer.sites import Model, find_sites, language_models, layers_of, split_of, weights_of


@dataclass(frozen=True)
class Shard:
    """`tensors` has one entry, or one for each of `weight.experts`; `linears` are their owners, if any."""

    weight: WeightId
    tensors: list[nn.Parameter]
    linears: list[nn.Module]
    # The dimension, counted from the end, that `group` splits. A bias counts as a column.
    dim: int | None
    group: dist.ProcessGroup | None
    config: Any

    def join(self, parts: list[Tensor]) -> Tensor:
        """The canonical form, from each rank's values, codes or scales. Vocabulary padding stays."""
        if self.weight.role.endswith("fc1") and self.config.gated_linear_unit and len(parts) > 1:
            halves = [part.chunk(2, dim=-2) for part in parts]
            return torch.cat([gate for gate, _ in halves] + [up for _, up in halves], dim=-2)
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim=self.dim or -1)
        if self.weight.role.startswith("attention.qkv"):
            return whole.index_select(self.dim or -1, self._qkv_order(whole.device))
        return whole

    def cut(self, canonical: Tensor) -> Tensor:
        """This rank's part of one canonical matrix or vector: the inverse of `join`."""
        if self.weight.role.startswith("attention.qkv"):
            canonical = canonical[self._qkv_order(canonical.device).argsort()]
        if self.dim is None or self.group is None:
            return canonical
        gated = self.weight.role.endswith("fc1") and self.config.gated_linear_unit
        pieces = canonical.chunk(self.group.size() * (2 if gated else 1), dim=self.dim)
        return torch.cat(pieces[self.group.rank() :: self.group.size()], dim=self.dim)

    def _qkv_order(self, device: torch.device) -> Tensor:
        """Megatron stores each key-value head behind its own queries."""
        groups, head = self.config.num_query_groups, self.config.kv_channels
        queries = self.config.num_attention_heads // groups * head
        rows = torch.arange(groups * (queries + 2 * head), device=device).view(groups, -1)
        return torch.cat([part.flatten() for part in rows.split([queries, head, head], dim=1)])


def local_shards(model: Model) -> list[Shard]:
    """Every parameter on this rank, once, in the same order on ranks that hold the same layers."""
    shards = [*_linear_shards(model)]
    seen = {tensor for shard in shards for tensor in shard.tensors}
    chunks = language_models(model)
    scopes = [(position.index, layer) for position, layer in layers_of(model) if not position.mtp]
    for layer, scope in [*scopes, *((None, chunk) for chunk in chunks)]:
        for path, parameter in scope.named_parameters():
            if parameter in seen or path.startswith("mtp."):
                continue
            if path not in MEGATRON_ROLES:
                raise InputError(
                    f"The parameter {path} has no Hugging Face name. Weights can be loaded and synced "
                    "for Qwen2-MoE, Qwen3-MoE and GraniteMoE models."
                )
            seen.add(parameter)
            split = getattr(parameter, "tensor_model_parallel", False) or path.endswith("linear_qkv.bias")
            dim, group = (-parameter.ndim, chunks[0].pg_collection.tp) if split else (None, None)
            shards.append(
                Shard(WeightId(MEGATRON_ROLES[path], layer), [parameter], [], dim, group, chunks[0].config)
            )
    return shards


def _linear_shards(model: Model) -> Iterator[Shard]:
    chunk = language_models(model)[0]
    sites = [site for site in find_sites(model) if not site.position.mtp]
    sites.sort(key=lambda site: (site.position, site.module))
    for (position, module), same in groupby(sites, lambda site: (site.position, site.module)):
        linears = [site.linear for site in same]
        tensors = [weight for linear in linears for weight in weights_of(linear)]
        experts = None
        if module.startswith("routed_experts"):
            first = chunk.pg_collection.ep.rank() * len(tensors)
            experts = range(first, first + len(tensors))
        elif len(tensors) > 1:
            raise InputError(
                f"{module} of {position} is several linears (MLA), which have no Hugging Face names."
            )
        split = split_of(linears[0])
        dim, group = (split[0] - 2, split[1]) if split else (-2, None)
        yield Shard(WeightId(module, position.index, experts), tensors, linears, dim, group, chunk.config)
