"""Which format each linear would get from Megatron's flags and precision file."""

from dataclasses import dataclass

from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.audit.precision_file import ModuleRecipe, PrecisionFile
from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.side import Formats, audited_linears, describe_linears
from megatron_nvfp4.models.shapes import MEGATRON_PATHS, Linear, ModelShapes

_ROUTED_PATHS = (MEGATRON_PATHS["routed_experts.fc1"], MEGATRON_PATHS["routed_experts.fc2"])
_UNEVEN_STAGES = (
    "--decoder-first-pipeline-num-layers",
    "--decoder-last-pipeline-num-layers",
    "--pipeline-model-parallel-layout",
    "--account-for-embedding-in-pipeline-split",
    "--account-for-loss-in-pipeline-split",
)


@dataclass(frozen=True)
class TrainerLayers:
    outer_format: str
    layers: int
    matches: dict[Linear, ModuleRecipe | None]

    def formats(self, first_bf16: int, last_bf16: int) -> Formats:
        formats = {}
        for linear, recipe in self.matches.items():
            inside = linear.layer is not None and first_bf16 <= linear.layer < self.layers - last_bf16
            outer = self.outer_format if inside else "bf16"
            formats[linear] = recipe.format if recipe and recipe.applies_inside(outer) else outer
        return formats


def match_layers(
    launch: Launch, file: PrecisionFile | None, outer_format: str, shapes: ModelShapes, report: Report
) -> TrainerLayers:
    count = len(shapes.layer_names)
    # Flags that describe the model but lack this one give each expert a module of its own.
    sequential = launch.has("--num-experts") and not launch.has("--moe-grouped-gemm")

    def match(linear: Linear, layer: int) -> ModuleRecipe | None:
        if file is None or linear.megatron_path is None:
            return None
        path = linear.megatron_path
        if sequential and linear.routed:
            path = path.replace(".experts.", ".experts.local_experts.0.")
        return file.recipe_for(f"decoder.layers.{layer}.{path}")

    linears = audited_linears(shapes)
    matches = {linear: match(linear, linear.layer or 0) for linear in linears}
    if file and sequential:
        report.warning(
            "expert-names",
            "Without --moe-grouped-gemm, Megatron names experts mlp.experts.local_experts.N.linear_fc1, "
            "which globs for mlp.experts.linear_fc1 miss. Add the flag.",
        )
    numbered = [linear for linear in linears if matches[linear] is not match(linear, 0)]
    if file and numbered:
        chunk = _report_layer_globs(launch, file, describe_linears(numbered, shapes), count, report)
        matches = {linear: match(linear, (linear.layer or 0) % chunk) for linear in linears}

    unnamed = [
        linear for linear in linears if linear.megatron_path and not linear.routed and not matches[linear]
    ]
    if unnamed and outer_format != "bf16":
        cause = f"No matcher in {file.source} names" if file else "There is no precision file to spare"
        report.warning(
            "inherited-format",
            f"{cause} these linears, so they inherit {outer_format.upper()}: "
            f"{describe_linears(unnamed, shapes)}. The stable recipe quantizes routed experts only. End the "
            "matchers with a catch-all: pattern '*', config bf16.",
        )
    if file:
        _report_broad_globs(file, matches, shapes, report)
    return TrainerLayers(outer_format, count, matches)


def _report_broad_globs(
    file: PrecisionFile, matches: dict[Linear, ModuleRecipe | None], shapes: ModelShapes, report: Report
) -> None:
    """A glob such as `*.linear_fc1` was written for routed experts, on a model that had no other MLP."""
    for_experts = {file.first_pattern(f"decoder.layers.0.{path}") for path in _ROUTED_PATHS} - {None}
    caught = [
        linear
        for linear, recipe in matches.items()
        if recipe and recipe.format != "bf16" and not linear.routed
        if file.first_pattern(f"decoder.layers.0.{linear.megatron_path}") in for_experts
    ]
    if caught:
        report.warning(
            "inherited-format",
            f"No matcher in {file.source} names these linears, so the routed experts' glob quantizes them "
            f"too: {describe_linears(caught, shapes)}. Engines have per-token scales for routed experts "
            "only. Narrow the glob to '*.mlp.experts.linear_fc*'.",
        )


def _report_layer_globs(launch: Launch, file: PrecisionFile, which: str, count: int, report: Report) -> int:
    """Returns how many layers Megatron numbers before it starts again from zero."""
    stages = launch.number("--pipeline-model-parallel-size", default=1)
    if stages == 1 and launch.has("--pipeline-model-parallel-size"):
        return count
    report.add(
        "error" if stages > 1 else "warning",
        "layer-globs",
        f"{file.source} picks layers by number ({which}), but Megatron numbers layers from zero in each "
        f"pipeline stage, so with {stages if stages > 1 else 'several'} stages these globs miss or hit other "
        "layers. Use --first-last-layers-bf16, or this package's plugin.",
    )
    if launch.has(*_UNEVEN_STAGES):
        return count
    chunks = stages * launch.number("--num-virtual-stages-per-pipeline-rank", default=1)
    return launch.number("--num-layers-per-virtual-pipeline-stage", default=max(count // chunks, 1))
