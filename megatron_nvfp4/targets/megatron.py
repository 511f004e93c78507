"""Megatron's own flags and precision file, or this package's plugin where those fall short."""

from dataclasses import dataclass
from typing import Any

import yaml

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.planning import precision_of, quantized_linears
from megatron_nvfp4.models.shapes import Linear
from megatron_nvfp4.recipe import Precision, load_recipe
from megatron_nvfp4.recipe.layer_selection import format_layers
from megatron_nvfp4.recipe.loading import shipped_recipes
from megatron_nvfp4.targets import transformer_engine
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE, Request, Settings, single_precision

PRECISION_FILE = "te_precision.yaml"
RECIPE_FILE = "resolved_recipe.yaml"
USE_PLUGIN = "With --plugin, this package applies the recipe itself."

_WHOLE_EXPERTS = ["--expert-tensor-parallel-size", "1"]


@dataclass(frozen=True)
class NativePlan:
    """A plan as Megatron spells it: one precision, BF16 layers at both ends, and globs between them."""

    precision: Precision
    first_bf16: int
    last_bf16: int
    precision_file: str
    names_layers: bool


def emit_megatron(request: Request) -> Settings:
    if request.plugin:
        note = f'Start the script as: python -m megatron_nvfp4 run --recipe "${RECIPE_VARIABLE}" SCRIPT ...'
        return plugin_settings(request) + Settings(warnings=[note])
    return native_settings(request, remedy=USE_PLUGIN)


def plugin_settings(request: Request) -> Settings:
    return recipe_variable(request) + Settings(args=["--bf16", "--moe-grouped-gemm", *_WHOLE_EXPERTS])


def recipe_variable(request: Request) -> Settings:
    recipe = request.plan.recipe
    if recipe.name in shipped_recipes() and load_recipe(recipe.name) == recipe:
        return Settings(env={RECIPE_VARIABLE: recipe.name})
    if request.recipe_file:
        return Settings(env={RECIPE_VARIABLE: str(request.recipe_file)})
    env = {RECIPE_VARIABLE: str(request.folder / RECIPE_FILE)}
    return Settings(env=env, files={RECIPE_FILE: recipe.to_yaml()})


def native_settings(request: Request, *, remedy: str) -> Settings:
    native = native_plan(request, remedy=remedy)
    if native is None:
        return Settings(args=["--bf16"])
    # Without grouped GEMM the experts have other names, which the globs would miss.
    args = ["--bf16", "--transformer-impl", "transformer_engine", "--moe-grouped-gemm", *_WHOLE_EXPERTS]
    if native.precision.format == "nvfp4":
        args += ["--fp4-format", "e2m1", "--fp4-recipe", "nvfp4"]
    else:
        args += ["--fp8-format", "e4m3", "--fp8-recipe", "mxfp8"]
    args += ["--te-precision-config-file", str(request.folder / PRECISION_FILE)]
    if native.first_bf16 or native.last_bf16:
        # Both counts, since Megatron takes an omitted one as 1.
        args += ["--first-last-layers-bf16", "--num-layers-at-start-in-bf16", str(native.first_bf16)]
        args += ["--num-layers-at-end-in-bf16", str(native.last_bf16)]
    if native.names_layers:
        args += ["--pipeline-model-parallel-size", "1"]
    return Settings(
        env=transformer_engine.variables(request.plan, native.precision),
        args=args,
        files={PRECISION_FILE: native.precision_file},
        notes=[
            "Export the variables before Python starts: TransformerEngine reads them on import.",
            f"Layer numbers assume --num-layers {len(request.plan.layout.layers)}.",
        ],
    )


def native_plan(request: Request, *, remedy: str) -> NativePlan | None:
    """None if nothing is quantized."""
    plan, shapes = request.plan, request.shapes
    precision = single_precision(plan, forward_only=False, remedy=remedy)
    if precision is None:
        return None
    if precision.activations == "bf16":
        raise InputError(f"TransformerEngine cannot quantize weights without activations. {remedy}".strip())
    packed = [linear for linear, _ in quantized_linears(plan, shapes)]
    if any(linear.mtp for linear in packed):
        raise InputError(f"These settings cannot quantize MTP layers. Keep them in bf16. {remedy}".strip())

    paths = list(dict.fromkeys(str(linear.megatron_path) for linear in packed))
    spared: dict[int, list[Linear]] = {}
    for linear in shapes.linears:
        if linear.megatron_path in paths and not linear.mtp and not precision_of(plan, linear).quantized:
            spared.setdefault(linear.layer or 0, []).append(linear)
    layers = [linear.layer or 0 for linear in packed]
    first, last, count = min(layers), max(layers), len(plan.layout.layers)
    first_bf16 = first if any(layer < first for layer in spared) else 0
    last_bf16 = count - 1 - last if any(layer > last for layer in spared) else 0
    between = {layer: linears for layer, linears in spared.items() if first <= layer <= last}
    if between and request.pipeline_stages != 1:
        raise InputError(
            f"Layers {format_layers(between)} differ from their neighbours, which takes a glob for each "
            "layer, and Megatron numbers layers from zero in each pipeline stage. Keep BF16 layers at the "
            f"two ends, or give --pp 1 if you use no pipeline stages. {remedy}".strip()
        )
    stage_layers = count // (request.pipeline_stages or 1)
    if precision.format == "mxfp8" and max(first_bf16, last_bf16) > stage_layers:
        raise InputError(
            f"Under MXFP8, Megatron allows no more BF16 layers at an end than the {stage_layers} of one "
            f"pipeline stage. Use fewer stages. {remedy}".strip()
        )
    exceptions = [f"*decoder.layers.{n}.{linear.megatron_path}" for n in between for linear in between[n]]
    text = _precision_file(precision, [f"*.{path}" for path in paths], list(dict.fromkeys(exceptions)))
    return NativePlan(precision, first_bf16, last_bf16, text, names_layers=bool(between))


def _precision_file(precision: Precision, quantized: list[str], exceptions: list[str]) -> str:
    kind = "fp4_quantization_recipe" if precision.format == "nvfp4" else "fp8_quantization_recipe"
    recipes: dict[str, dict[str, Any]] = {precision.format: {kind: precision.format}, "bf16": {}}
    # The first match wins, and a linear that nothing matches would inherit the global format.
    choices = [
        ("*mtp.*", "bf16"),
        *((pattern, "bf16") for pattern in exceptions),
        *((pattern, precision.format) for pattern in quantized),
        ("*", "bf16"),
    ]
    content = {
        "configs": {
            name: {"transformer_engine_config_type": "TEQuantizationParams", "training_recipe": recipe}
            for name, recipe in recipes.items()
        },
        "matchers": {
            pattern.strip("*.").replace(".", "_") or "everything_else": {
                "type": "glob",
                "enabled": True,
                "pattern": pattern,
                "config": config,
            }
            for pattern, config in choices
        },
    }
    return yaml.safe_dump(content, sort_keys=False)
