"""What a recipe knows of a model: which quantizable modules each layer has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

MODULE_GROUPS = {
    "attention": ("attention.qkv", "attention.proj"),
    "dense_mlp": ("dense_mlp.fc1", "dense_mlp.fc2"),
    "shared_experts": ("shared_experts.fc1", "shared_experts.fc2"),
    "routed_experts": ("routed_experts.fc1", "routed_experts.fc2"),
}
LEAF_MODULES = tuple(leaf for leaves in MODULE_GROUPS.values() for leaf in leaves)
# These are no linears. Only a rule that names them selects them, and a layout does not list them.
CACHE = "kv_cache"
CACHE_PARTS = ("kv_cache.keys", "kv_cache.values")


class Site(NamedTuple):
    """One leaf module of one layer. Layers count from zero, and again from zero among MTP layers."""

    layer: int
    module: str
    mtp: bool = False

    @property
    def group(self) -> str:
        return self.module.partition(".")[0]


@dataclass(frozen=True)
class ModelLayout:
    layers: tuple[frozenset[str], ...]
    mtp_layers: tuple[frozenset[str], ...] = ()

    def __post_init__(self) -> None:
        if unknown := frozenset().union(*self.layers, *self.mtp_layers).difference(LEAF_MODULES):
            raise ValueError(f"{sorted(unknown)} are not leaf modules; use {', '.join(LEAF_MODULES)}.")

    def sites(self) -> Iterator[Site]:
        yield from self.sites_in(range(len(self.layers)), mtp=False)
        yield from self.sites_in(range(len(self.mtp_layers)), mtp=True)

    def cache_sites(self, layers: Iterable[int]) -> Iterator[Site]:
        attending = (index for index in layers if "attention.qkv" in self.layers[index])
        return (Site(index, part) for index in attending for part in CACHE_PARTS)

    def sites_in(self, layers: Iterable[int], *, mtp: bool) -> Iterator[Site]:
        stack = self.mtp_layers if mtp else self.layers
        for index in layers:
            yield from (Site(index, module, mtp) for module in LEAF_MODULES if module in stack[index])
