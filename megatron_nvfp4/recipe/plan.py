"""Applies a recipe's rules to a model's layout. Precision is decided here and nowhere else."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.recipe.definition import Recipe, Rule
from megatron_nvfp4.recipe.layer_selection import LayerSelection, format_layers
from megatron_nvfp4.recipe.layout import CACHE, CACHE_PARTS, ModelLayout, Site
from megatron_nvfp4.recipe.precision import BF16, Precision
from megatron_nvfp4.recipe.python_rules import find_rule


class RecipeWarning(UserWarning):
    """The recipe is valid, but probably not what its author meant."""


@dataclass(frozen=True)
class PrecisionPlan:
    recipe: Recipe
    layout: ModelLayout
    _deciding_rules: Mapping[Site, Rule | None] = field(repr=False, hash=False)

    def rule(self, layer: int, module: str, *, mtp: bool = False) -> Rule | None:
        """The rule that decided this module, or None where no rule names it."""
        try:
            return self._deciding_rules[Site(layer, module, mtp)]
        except KeyError:
            raise KeyError(f"The model has no {module} in {'MTP ' if mtp else ''}layer {layer}.") from None

    def precision(self, layer: int, module: str, *, mtp: bool = False) -> Precision:
        rule = self.rule(layer, module, mtp=mtp)
        return rule.precision if rule else BF16

    def items(self) -> Iterator[tuple[Site, Precision]]:
        """The linears."""
        decided = self._deciding_rules.items()
        return ((site, rule.precision if rule else BF16) for site, rule in decided if site.group != CACHE)

    def cache_items(self) -> Iterator[tuple[Site, Precision]]:
        """The keys and values that some rule names."""
        decided = self._deciding_rules.items()
        return ((site, rule.precision) for site, rule in decided if rule and site.group == CACHE)

    @cached_property
    def cache_formats(self) -> dict[int, CacheFormat]:
        """By layer, for those whose keys or values are quantized."""
        layers = dict.fromkeys(site.layer for site, precision in self.cache_items() if precision.quantized)
        return {
            layer: CacheFormat(*(self.precision(layer, part).cache_format for part in CACHE_PARTS))
            for layer in layers
        }

    def precisions(self) -> set[Precision]:
        """Every precision of a linear, BF16 included."""
        return {precision for _, precision in self.items()}

    def resolved_recipe(self) -> Recipe:
        """One that gives this plan without Python rules. It lists the layers that they decided instead."""
        if not any(rule.python_rule for rule in self.recipe.rules):
            return self.recipe
        rules = [
            one
            for rule in self.recipe.rules
            for one in (self._spelled_out(rule) if rule.python_rule else [rule])
        ]
        used = tuple(one for one in self.recipe.precisions if any(rule.precision == one for rule in rules))
        return replace(self.recipe, precisions=used, rules=tuple(rules))

    def _spelled_out(self, rule: Rule) -> Iterator[Rule]:
        sites, modules = defaultdict(list), defaultdict(list)
        for site in (site for site, deciding in self._deciding_rules.items() if deciding is rule):
            sites[site.module].append(site)
        for module, found in sites.items():
            terms = (
                format_layers(one.layer for one in found if not one.mtp),
                "mtp" * any(one.mtp for one in found),
            )
            modules[", ".join(filter(None, terms))].append(module)
        for layers, names in modules.items():
            selection = LayerSelection.parse(layers)
            yield Rule(precision=rule.precision, modules=tuple(names), layers=selection, optional=True)


def resolve(recipe: Recipe, layout: ModelLayout) -> PrecisionPlan:
    caches = layout.cache_sites(range(len(layout.layers)))
    decided: dict[Site, Rule | None] = dict.fromkeys([*layout.sites(), *caches])
    for rule in recipe.rules:
        sites = _matching_sites(rule, layout)
        before = {site: decided[site] for site in sites}
        if rule.layers is None and rule.precision.quantized:
            _warn_if_inherited_bf16_is_undone(rule, before)
        if not rule.optional:
            _warn_if_nothing_changes(rule, before, recipe)
        decided.update(dict.fromkeys(sites, rule))
    plan = PrecisionPlan(recipe, layout, decided)
    if recipe.precisions and plan.precisions() == {BF16} and not plan.cache_formats:
        message = f"The recipe '{recipe.name}' leaves every module of this model in BF16. Check its rules."
        warnings.warn(message, RecipeWarning, stacklevel=2)
    return plan


def _matching_sites(rule: Rule, layout: ModelLayout) -> list[Site]:
    count = len(layout.layers)
    layers = sorted(rule.layers.decoder_layers(count)) if rule.layers else range(count)
    mtp_layers = range(len(layout.mtp_layers) if rule.layers and rule.layers.mtp else 0)
    caches = layout.cache_sites(layers if rule.modules else ())
    sites = [
        site
        for site in (*layout.sites_in(layers, mtp=False), *layout.sites_in(mtp_layers, mtp=True), *caches)
        if rule.modules is None or site.module in rule.modules or site.group in rule.modules
    ]
    if rule.python_rule:
        try:
            applies = find_rule(rule.python_rule)
            inspect.signature(applies).bind(None, layout, **rule.options)
        except (InputError, TypeError) as error:
            raise InputError(f"{rule.place}: rule '{rule.python_rule}': {error}") from None
        sites = [site for site in sites if applies(site, layout, **rule.options)]
    if rule.optional:
        return sites
    remedy = "Correct the rule, or add 'optional: true'."
    if rule.layers and (beyond := rule.layers.terms_beyond(count)):
        raise InputError(
            f"{rule.place}: layers: '{beyond[0]}' is out of range: the model has {count} layers, "
            f"0 to {count - 1}. {remedy}"
        )
    if not sites:
        raise InputError(
            f"{rule.place}: the rule '{rule}' matches nothing. The model has {_contents(layout)}. {remedy}"
        )
    return sites


def _contents(layout: ModelLayout) -> str:
    layers: dict[str, list[int]] = {}
    for site in layout.sites():
        if not site.mtp:
            layers.setdefault(site.group, []).append(site.layer)
    groups = [f"{group} in layers {format_layers(found)}" for group, found in layers.items()]
    return "; ".join([*groups, f"{len(layout.mtp_layers) or 'no'} MTP layers"])


def _warn_if_inherited_bf16_is_undone(rule: Rule, before: dict[Site, Rule | None]) -> None:
    undone = {
        site.layer: earlier
        for site, earlier in before.items()
        if earlier and not earlier.precision.quantized and earlier.file != rule.file
    }
    for earlier in dict.fromkeys(undone.values()):
        layers = format_layers(layer for layer, found in undone.items() if found is earlier)
        warnings.warn(
            f"{rule.place}: the rule '{rule}' has no 'layers', so it undoes the inherited rule '{earlier}' "
            f"in layers {layers}. Repeat that rule after it, or say 'layers: all' if this is meant.",
            RecipeWarning,
            stacklevel=3,
        )


def _warn_if_nothing_changes(rule: Rule, before: dict[Site, Rule | None], recipe: Recipe) -> None:
    """Only where earlier rules say the same. To spell out the default, BF16, misleads nobody."""
    earlier = [found for found in before.values() if found and found.precision == rule.precision]
    if len(earlier) < len(before):
        return
    remedy = "Delete it, or add 'optional: true'."
    quantizing = next((one for one in recipe.rules if one.precision.quantized), None)
    if quantizing and rule.layers and not rule.precision.quantized:
        modules = f", modules: [{', '.join(quantizing.modules)}]" if quantizing.modules else ""
        remedy += (
            " To keep fewer layers in BF16, put this rule before it: "
            f"{{layers: all{modules}, precision: {quantizing.precision.name}}}"
        )
    warnings.warn(
        f"{rule.place}: the rule '{rule}' changes nothing, because the earlier rule '{earlier[-1]}' still "
        f"applies. {remedy}",
        RecipeWarning,
        stacklevel=3,
    )
