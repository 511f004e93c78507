"""The ways in which a probe runs a model, in terms that are equal whenever the arithmetic is."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.recipe import BF16, Precision, PrecisionPlan
from megatron_nvfp4.recipe.layout import CACHE_PARTS

# The quantized modules of one layer. Empty for BF16.
type Form = frozenset[tuple[str, Precision]]

UNQUANTIZED: Form = frozenset()


def form_of(modules: Iterable[tuple[str, Precision]]) -> Form:
    """Names and backward modes are dropped: they do not change a forward pass."""
    return frozenset(
        (module, replace(precision, name="", backward="dequantized"))
        for module, precision in modules
        if precision.quantized
    )


def cache_of(form: Form) -> CacheFormat | None:
    keys, values = (dict(form).get(part, BF16).cache_format for part in CACHE_PARTS)
    return CacheFormat(keys, values) if keys or values else None


@dataclass(frozen=True)
class Variant:
    """A form for each of a model's first layers, and the engine that runs them."""

    forms: tuple[Form, ...]
    sampler: bool = False

    @classmethod
    def of(cls, plan: PrecisionPlan) -> "Variant":
        decided = [pair for pair in (*plan.items(), *plan.cache_items()) if not pair[0].mtp]
        return cls(
            tuple(
                form_of((site.module, precision) for site, precision in decided if site.layer == layer)
                for layer in range(len(plan.layout.layers))
            )
        )

    @classmethod
    def one_layer(cls, layer: int, form: Form, depth: int) -> "Variant":
        return cls(tuple(form if index == layer else UNQUANTIZED for index in range(depth)))

    def first(self, layers: int) -> "Variant":
        return replace(self, forms=self.forms[:layers])

    def only_cache(self) -> "Variant":
        forms = (frozenset(pair for pair in form if pair[0] in CACHE_PARTS) for form in self.forms)
        return replace(self, forms=tuple(forms))

    def in_sampler(self) -> "Variant":
        return replace(self, sampler=True)
