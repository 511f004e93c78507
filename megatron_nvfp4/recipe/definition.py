"""A recipe with its inheritance resolved."""

from dataclasses import asdict, dataclass, field
from typing import Any

import yaml

from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.recipe.layout import CACHE
from megatron_nvfp4.recipe.precision import Precision
from megatron_nvfp4.recipe.schema import RECIPE_VERSION


@dataclass(frozen=True, kw_only=True)
class Rule:
    precision: Precision
    modules: tuple[str, ...] | None = None
    layers: LayerSelection | None = None
    python_rule: str | None = None
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    optional: bool = False
    place: str = field(default="", compare=False)
    """`file:line`."""

    @property
    def file(self) -> str:
        return self.place.rpartition(":")[0]

    def __str__(self) -> str:
        parts = [
            ", ".join(self.modules or ["all modules"]),
            f"in layers {self.layers}" if self.layers else "",
            f"where {self.python_rule}" if self.python_rule else "",
        ]
        return f"{' '.join(filter(None, parts))} -> {self.precision.name}"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    description: str = ""
    precisions: tuple[Precision, ...] = ()
    rules: tuple[Rule, ...] = ()

    @property
    def linear_precisions(self) -> list[Precision]:
        """Those that a rule gives to some linear, and not to the KV cache alone."""
        used = {
            rule.precision
            for rule in self.rules
            if rule.modules is None or not all(name.startswith(CACHE) for name in rule.modules)
        }
        return [precision for precision in self.precisions if precision in used]

    def to_yaml(self) -> str:
        """A file that extends nothing, relies on no default, and loads back to an equal recipe."""
        content = {
            "version": RECIPE_VERSION,
            "name": self.name,
            "description": self.description,
            "precisions": {precision.name: _precision_keys(precision) for precision in self.precisions},
            "rules": [_rule_keys(rule) for rule in self.rules],
        }
        return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


class _Dumper(yaml.SafeDumper):
    """Quotes text that starts like a number, since our reader knows more spellings of numbers than PyYAML."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        ambiguous = text[:1] in "0123456789+-." or text.lower() in ("null", "true", "false")
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _precision_keys(precision: Precision) -> dict[str, Any]:
    keys: dict[str, Any] = {"format": precision.format, "activations": precision.activations}
    if precision.format == "nvfp4":
        keys["weight_block"] = precision.weight_block
    weights, activations = precision.weight_four_over_six, precision.activation_four_over_six
    if weights and activations:
        apart = {} if weights == activations else {"activations": asdict(activations)}
        keys["four_over_six"] = {"apply_to": "all", **asdict(weights), **apart}
    elif only := weights or activations:
        keys["four_over_six"] = {"apply_to": "weights" if weights else "activations", **asdict(only)}
    return keys | {"backward": precision.backward}


def _rule_keys(rule: Rule) -> dict[str, Any]:
    keys = {
        "layers": rule.layers and str(rule.layers),
        "modules": rule.modules and list(rule.modules),
        "rule": rule.python_rule,
        "options": rule.options,
        "precision": rule.precision.name,
        "optional": rule.optional,
    }
    return {key: value for key, value in keys.items() if value}
