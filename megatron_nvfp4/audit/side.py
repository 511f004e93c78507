"""What one party would really compute, as far as its inputs tell."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.models.planning import precision_of
from megatron_nvfp4.models.shapes import Linear, ModelShapes
from megatron_nvfp4.recipe import FourOverSix, Precision, PrecisionPlan
from megatron_nvfp4.recipe.layer_selection import format_layers

CHECKPOINT = "the checkpoint"

type Formats = dict[Linear, str]
type Operand = Literal["weight", "activation"]


@dataclass(frozen=True)
class Setting:
    value: str
    origin: str = ""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """How to ask this party for each value."""
    certain: bool = True
    joint_spellings: Mapping[str, str] = field(default_factory=dict)
    """In their place, where one variable covers weights and activations and the other must change too."""


type Settings = dict[str, Setting]


@dataclass(kw_only=True)
class Side:
    name: str
    formats: Formats | None = None
    formats_given_ends: Callable[[int, int], Formats] | None = None
    """Set where the counts of first and last BF16 layers are unknown."""
    quantizers: list[Settings] = field(default_factory=list)
    """One entry for each way in which it quantizes. A missing key is unknown, or does not apply."""
    expert_shards: Setting | None = None
    caches: Mapping[int, CacheFormat] | None = None
    """The layers whose KV cache it quantizes."""

    def uses(self, number_format: str) -> bool:
        return self.formats is not None and number_format in self.formats.values()


def audited_linears(shapes: ModelShapes) -> list[Linear]:
    """Not routers, which no engine packs, nor MTP layers, which only draft tokens."""
    return [
        linear
        for linear in shapes.linears
        if not linear.mtp and (linear.megatron_path or linear.layer is None)
    ]


def side_of_plan(name: str, plan: PrecisionPlan, shapes: ModelShapes) -> Side:
    in_use = plan.precisions()
    return Side(
        name=name,
        caches=plan.cache_formats,
        formats={linear: precision_of(plan, linear).format for linear in audited_linears(shapes)},
        quantizers=[
            _settings(precision, plan) for precision in plan.recipe.precisions if precision in in_use
        ],
    )


def four_over_six_settings(
    operand: Operand, search: FourOverSix | None, origin: str, *, certain: bool = True
) -> Settings:
    values = {"4/6": "on" if search else "off"}
    if search:
        values["4/6 bound"] = str(search.e4m3_max)
        values["4/6 error mode"] = search.error.upper()
        values["4/6 fast error"] = "on" if search.fast_error else "off"
    return {f"{operand} {key}": Setting(value, origin, certain=certain) for key, value in values.items()}


def weight_settings(precision: Precision, origin: str, *, certain: bool = True) -> Settings:
    search = four_over_six_settings("weight", precision.weight_four_over_six, origin, certain=certain)
    return {"weight blocks": Setting(precision.weight_block, origin, certain=certain), **search}


def _settings(precision: Precision, plan: PrecisionPlan) -> Settings:
    origin = plan.recipe.name
    settings = {"backward pass": Setting(precision.backward, origin)}
    if precision.format != "nvfp4":
        return settings
    settings |= {
        "activation scales": Setting(precision.activations, origin),
        **weight_settings(precision, origin),
    }
    if precision.activations != "bf16":
        settings |= four_over_six_settings("activation", precision.activation_four_over_six, origin)
        settings["quantizer fast math"] = Setting("off", origin)
    return settings


def describe_linears(linears: Iterable[Linear], shapes: ModelShapes) -> str:
    """Such as `routed_experts in layers 40-47; lm_head`."""
    layers: dict[str, set[int]] = {}
    for linear in linears:
        own_name = linear.name.removeprefix(f"{shapes.layer_names[linear.layer or 0]}.")
        layers.setdefault(linear.module or own_name, set()).update(
            [] if linear.layer is None else [linear.layer]
        )
    parts = []
    for name, numbers in layers.items():
        group = name.partition(".")[0]
        siblings = [found for other, found in layers.items() if other.startswith(f"{group}.")]
        label = group if len(siblings) > 1 and all(found == numbers for found in siblings) else name
        parts.append(
            f"{label} in layer{'s' * (len(numbers) > 1)} {format_layers(numbers)}" if numbers else label
        )
    return "; ".join(dict.fromkeys(parts))
