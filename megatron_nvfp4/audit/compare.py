"""Finds where the parties disagree."""

from itertools import combinations
from typing import NamedTuple

from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.side import Formats, Setting, Side, describe_linears
from megatron_nvfp4.models.shapes import Linear, ModelShapes
from megatron_nvfp4.recipe.layer_selection import format_layers
from megatron_nvfp4.targets.engine import BATCH_SCALE_WARNING, STATIC_SCALE_WARNING

RECIPE = "the recipe"

_CONSEQUENCES = {
    "scales": "Every activation is then rounded differently.",
    "blocks": "Nearly every weight then gets another scale.",
    "4/6": "The blocks that choose 4 then get other values.",
    "bound": "The outer scale then differs, and with it most values.",
    "mode": "Some blocks then choose differently between 4 and 6.",
    "error": "Blocks near a tie then choose differently between 4 and 6.",
    "math": "Approximate reciprocals then move values near a rounding boundary.",
    "pass": "The gradient is then not the one that the recipe defines.",
}


class _Change(NamedTuple):
    party: str
    setting: Setting
    value: str


def compare_quantizers(sides: list[Side], report: Report, *, through_plugin: bool) -> None:
    held: dict[str, list[tuple[str, Setting]]] = {}
    for side in sides:
        for quantizer in side.quantizers:
            for key, setting in quantizer.items():
                if (side.name, setting) not in held.setdefault(key, []):
                    held[key].append((side.name, setting))
    changes = {key: _changes(entries) for key, entries in held.items() if _disagree(entries)}
    for key, entries in held.items():
        # A party may quantize in several ways, and agrees with another that has the same ones.
        if key in changes:
            certain = [entry for entry in entries if entry[1].certain]
            stances = ", ".join(f"{setting.value} in {name} ({setting.origin})" for name, setting in entries)
            report.add(
                "error" if _disagree(certain) else "warning",
                key.replace("4/6", "four-over-six").replace(" ", "-"),
                f"{key.capitalize()}: {stances}. {_CONSEQUENCES[key.split()[-1]]} {_fix(key, changes)}",
            )

    def all_say(key: str, value: str) -> bool:
        stances = dict(held.get(key, []))
        return (
            "the sampler" in stances and len(stances) > 1 and {s.value for s in stances.values()} == {value}
        )

    if all_say("activation scales", "per_tensor"):
        report.warning("static-scale", BATCH_SCALE_WARNING if through_plugin else STATIC_SCALE_WARNING)
    if all_say("quantizer fast math", "on"):
        report.warning(
            "quantizer-fast-math",
            "Both sides use fast math, but each approximates in its own way, so their bytes differ. "
            "Set NVTE_USE_FAST_MATH=0 and FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH=1.",
        )


def _disagree(entries: list[tuple[str, Setting]]) -> bool:
    values: dict[str, set[str]] = {}
    for name, setting in entries:
        values.setdefault(name, set()).add(setting.value)
    return any(first != second for first, second in combinations(values.values(), 2))


def _changes(entries: list[tuple[str, Setting]]) -> list[_Change]:
    """Those that bring every party to one value, the recipe's if there is one. Empty if none can."""
    prescribed = [setting.value for name, setting in entries if name == RECIPE]
    for value in prescribed[:1] or dict.fromkeys(setting.value for _, setting in entries):
        changes = [_Change(name, setting, value) for name, setting in entries if setting.value != value]
        if all(value in change.setting.spellings for change in changes):
            return changes
    return []


def _fix(key: str, changes: dict[str, list[_Change]]) -> str:
    if not changes[key]:
        return "Take every side's settings, and the checkpoint, from one recipe with `emit` and `export`."
    operand, _, rest = key.partition(" ")
    twin = f"{'activation' if operand == 'weight' else 'weight'} {rest}"
    changing_both = {change.party for change in changes.get(twin, [])}
    orders = []
    for party, setting, value in changes[key]:
        joint = setting.joint_spellings if party in changing_both else {}
        orders.append(f"{joint.get(value, setting.spellings[value])} for {party}")
    return f"Set {' and '.join(orders)}."


def compare_layers(sides: list[Side], shapes: ModelShapes, report: Report) -> None:
    mapped = [side for side in sides if side.formats is not None]
    for first, second in combinations(mapped, 2):
        mine, theirs = (_beside(a, b, shapes, report) for a, b in ((first, second), (second, first)))
        differing: dict[tuple[str, str], list[Linear]] = {}
        for linear, number_format in mine.items():
            if number_format != theirs[linear]:
                differing.setdefault((number_format, theirs[linear]), []).append(linear)
        for (one, other), linears in differing.items():
            report.error(
                "layer-map",
                f"{describe_linears(linears, shapes)}: {one.upper()} in {first.name}, but {other.upper()} in "
                f"{second.name}, so they compute different functions there. Correct the BF16 layer counts, "
                "matchers or exclusions, or take all of them from one recipe with `emit` and `export`.",
            )


def _beside(side: Side, other: Side, shapes: ModelShapes, report: Report) -> Formats:
    """A side whose BF16 ends are unknown gets the benefit of the doubt: the other's."""
    assert side.formats is not None and other.formats is not None
    if side.formats_given_ends is None:
        return side.formats
    count = len(shapes.layer_names)
    packed = [
        linear.layer
        for linear, found in other.formats.items()
        if found != "bf16" and linear.layer is not None
    ]
    if not packed:
        return side.formats
    first, last = min(packed), count - 1 - max(packed)
    formats = side.formats_given_ends(first, last)
    if formats != side.formats:
        first *= side.formats_given_ends(0, last) != formats
        report.warning(
            "bf16-ends",
            "The trainer's flags were not given. Its layers match only if it has --first-last-layers-bf16 "
            f"--num-layers-at-start-in-bf16 {first} --num-layers-at-end-in-bf16 {last}.",
        )
    return formats


def compare_expert_shards(sides: list[Side], report: Report) -> None:
    entries = [(side.name, side.expert_shards) for side in sides if side.expert_shards]
    split = [(name, setting) for name, setting in entries if setting.value != "1"]
    if split:
        stances = ", ".join(f"{setting.value} in {name} ({setting.origin})" for name, setting in entries)
        fixes = " and ".join(f"{setting.spellings['1']} for {name}" for name, setting in split)
        report.add(
            "error" if _disagree(entries) else "warning",
            "expert-tensor-parallel",
            f"Expert tensor parallel size: {stances}. A split expert's per-token and weight scales each "
            f"cover one slice, so the sides round differently. Keep experts whole: {fixes}.",
        )


def compare_caches(sides: list[Side], report: Report) -> None:
    known = [(side.name, side.caches) for side in sides if side.caches is not None]
    for name, theirs in known[1:]:
        first, ours = known[0]
        if layers := [layer for layer in sorted({*ours, *theirs}) if ours.get(layer) != theirs.get(layer)]:
            report.error(
                "kv-cache",
                f"In layers {format_layers(layers)}, {first} and {name} differ in kv_cache: the first has "
                f"{ours.get(layers[0], 'BF16')}, and the second {theirs.get(layers[0], 'BF16')}. Give both "
                "the settings of `emit --plugin` for one recipe.",
            )
