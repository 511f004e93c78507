"""Resolves a recipe against a built model, in Hugging Face's layer numbers.

A `GPTModel` layer is a Hugging Face layer. `HybridModel` gives attention and MLP a position
each: Nemotron-H numbers those positions, while other families count each pair as one layer.
"""

from dataclasses import dataclass

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.recipe import ModelLayout, Precision, PrecisionPlan, Recipe, resolve
from megatron_nvfp4.trainer.sites import (
    BuiltLinear,
    Model,
    Position,
    gather_from_stages,
    language_models,
    layers_of,
)

_Contents = dict[Position, frozenset[str]]


@dataclass(frozen=True)
class NumberedPlan:
    plan: PrecisionPlan
    positions_per_layer: int

    def layer(self, position: Position) -> int:
        return position.index if position.mtp else position.index // self.positions_per_layer

    def precision(self, position: Position, module: str) -> Precision:
        return self.plan.precision(self.layer(position), module, mtp=position.mtp)


def plan_built_model(
    model: Model, sites: list[BuiltLinear], recipe: Recipe, hf_layers: int | None
) -> NumberedPlan:
    contents, mamba = _read_all_stages(model, sites)
    plans = [
        NumberedPlan(resolve(recipe, _layout(contents, size)), size)
        for size in _possible_sizes(model, contents, mamba, hf_layers)
    ]
    decisions = [
        (
            [plan.precision(at, name) for at in contents for name in sorted(contents[at])],
            [
                plan.plan.cache_formats.get(plan.layer(at))
                for at in contents
                if "attention.qkv" in contents[at]
            ],
        )
        for plan in plans
    ]
    if any(other != decisions[0] for other in decisions[1:]):
        counts = " or ".join(str(len(plan.plan.layout.layers)) for plan in plans)
        raise InputError(
            f"This HybridModel could be {counts} Hugging Face layers, and recipe '{recipe.name}' selects "
            "different linears in each case. Give the model's num_hidden_layers as hf_layers (--hf-layers)."
        )
    return plans[0]


def _read_all_stages(model: Model, sites: list[BuiltLinear]) -> tuple[_Contents, bool]:
    local: dict[Position, set[str]] = {position: set() for position, _ in layers_of(model)}
    for site in sites:
        local[site.position].add(site.module)
    stages = gather_from_stages(model, (local, any(hasattr(layer, "mixer") for _, layer in layers_of(model))))
    contents = {at: frozenset(names) for stage, _ in stages for at, names in stage.items()}

    expected = language_models(model)[0].config.num_layers
    if missing := [index for index in range(expected) if Position(False, index) not in contents]:
        raise InputError(
            f"Layers {missing} of {expected} are in none of the chunks given, so they would stay "
            "unquantized. Pass all of this rank's chunks in one list, on every pipeline rank."
        )
    return dict(sorted(contents.items())), any(mamba for _, mamba in stages)


def _possible_sizes(model: Model, contents: _Contents, mamba: bool, hf_layers: int | None) -> list[int]:
    decoder = [names for position, names in contents.items() if not position.mtp]
    sizes = [1]
    stack = language_models(model)[0].decoder
    # Only a HybridModel has this list, which older Megatrons call by the second name.
    if hasattr(stack, "layer_config_list") or hasattr(stack, "layer_type_list"):
        is_mlp = [any(not name.startswith("attention") for name in names) for names in decoder]
        if is_mlp == [False, True] * (len(decoder) // 2):
            sizes = [2, 1] if mamba or hf_layers is not None else [2]
        elif not mamba and hf_layers is None:
            raise InputError(
                "This HybridModel neither alternates attention and MLP nor has Mamba layers, so its Hugging "
                f"Face layer numbers are unknown. If each position is a layer, pass hf_layers={len(decoder)} "
                "(--hf-layers)."
            )
    if hf_layers is None:
        return sizes
    fitting = [size for size in sizes if size * hf_layers == len(decoder)]
    if not fitting:
        counts = " or ".join(str(len(decoder) // size) for size in sizes)
        raise InputError(f"hf_layers is {hf_layers}, but this model has {counts} layers.")
    return fitting


def _layout(contents: _Contents, size: int) -> ModelLayout:
    decoder = [names for position, names in contents.items() if not position.mtp]
    layers = tuple(
        frozenset().union(*decoder[start : start + size]) for start in range(0, len(decoder), size)
    )
    return ModelLayout(layers, tuple(names for position, names in contents.items() if position.mtp))
