"""What a Megatron trainer would compute."""

import base64
from typing import Any

from megatron_nvfp4.audit import engine_flags, limits
from megatron_nvfp4.audit.frameworks.miles import is_miles
from megatron_nvfp4.audit.launch import Launch, bf16_ends
from megatron_nvfp4.audit.precision_file import PrecisionFile
from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.side import Setting, Side, side_of_plan
from megatron_nvfp4.audit.trainer_layers import TrainerLayers, match_layers
from megatron_nvfp4.audit.trainer_quantizer import backward_setting, nvfp4_settings, report_ignored_attributes
from megatron_nvfp4.audit.unread import report_unread
from megatron_nvfp4.audit.variables import Variables
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document
from megatron_nvfp4.files.yaml import parse_yaml, read_yaml
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import Recipe
from megatron_nvfp4.targets.miles import INIT_HOOK
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE, ROLLOUT_VARIABLE, is_switched_on
from megatron_nvfp4.targets.transformer_engine import FAST_MATH

NAME = "the trainer"

_COMMANDS = ("megatron_nvfp4", "megatron-nvfp4")
_FILE_FLAG = "--te-precision-config-file"
_COUNT_FLAGS = ("--num-layers-at-start-in-bf16", "--num-layers-at-end-in-bf16")
# One of these shows that the words are the trainer's precision flags, so that a missing one is unset.
_PRECISION_FLAGS = (
    "--bf16",
    "--fp4-format",
    "--fp8-format",
    "--first-last-layers-bf16",
    _FILE_FLAG,
    *_COUNT_FLAGS,
)
_READ = (
    *_PRECISION_FLAGS,
    *("--fp4-recipe", "--fp8-recipe", "--fp4-param-gather", "--nvfp4-recipe", "--nvfp4-backend"),
    *("--train-env-vars", "--runtime-env-json"),
)


def trainer_side(
    launch: Launch, document: Document | None, expected: str | None, shapes: ModelShapes, report: Report
) -> Side:
    """`expected` is the format that the other inputs point to, for when the flags are unknown."""
    variables = None if launch.env is None else Variables(launch.env, report)
    if variables:
        variables.report_misspellings()
    # One file may start both sides.
    report_unread(launch, (*_READ, *engine_flags.READ), report)
    if launch.has("--fp16"):
        report.warning("dtype", "The trainer computes in FP16, and audit assumes BF16. Use --bf16.")
    if launch.set_after_import:
        report.error(
            "set-after-import",
            f"{launch.source} sets {', '.join(launch.set_after_import)} after importing Megatron, and "
            "TransformerEngine reads these once, on import, so they are ignored. Export them before Python "
            "starts.",
        )
    if recipe := _plugin_recipe(launch):
        return _plugin_side(recipe, launch, variables or Variables({}, report), shapes, report)

    side = Side(name=NAME, expert_shards=_expert_shards(launch))
    side.caches = {} if document or launch.has(*_PRECISION_FLAGS) else None
    layers = _layers(launch, document, expected, shapes, report)
    if layers and launch.has(*_PRECISION_FLAGS):
        side.formats = layers.formats(*bf16_ends(launch))
        _report_flags(launch, layers, variables, report)
    elif layers:
        side.formats, side.formats_given_ends = layers.formats(0, 0), layers.formats

    for number_format, attributes in _recipes_in_use(layers, side, expected):
        if number_format == "nvfp4":
            report_ignored_attributes(attributes, variables, report)
        if variables and number_format == "nvfp4":
            side.quantizers.append(nvfp4_settings(variables, attributes, report))
        elif variables and number_format == "mxfp8":
            side.quantizers.append(backward_setting(variables, attributes))
    return side


def _plugin_recipe(launch: Launch) -> Recipe | None:
    through_run = "run" in launch.words and any(word.endswith(_COMMANDS) for word in launch.words)
    flags = ["--nvfp4-recipe", *["--recipe"] * through_run]
    name = launch.value(*flags) or (launch.env or {}).get(RECIPE_VARIABLE)
    return launch.recipe(name) if name else None


def _plugin_side(
    recipe: Recipe, launch: Launch, variables: Variables, shapes: ModelShapes, report: Report
) -> Side:
    report.note(
        f"The trainer names the recipe {recipe.name}, so it is taken to run under this package's plugin."
    )
    plan = plan_model(recipe, shapes)
    limits.check_trainer(launch, plan, shapes, report)
    side = side_of_plan(NAME, plan, shapes)
    if side.uses("nvfp4") and variables.exactly_one(FAST_MATH, "TransformerEngine"):
        report.error(
            "variable-value", f"The plugin refuses {FAST_MATH}=1, which changes the bytes. Unset it."
        )
    if is_miles(launch) and launch.value(INIT_HOOK[0]) != INIT_HOOK[1]:
        report.error(
            "plugin-hook",
            f"miles ignores {RECIPE_VARIABLE} on its own, and would train in BF16. Add "
            f"{' '.join(INIT_HOOK)}.",
        )
    if side.uses("nvfp4") and is_miles(launch) and not is_switched_on(ROLLOUT_VARIABLE, launch.env or {}):
        # miles' weight sync reads the variables, whatever the plugin does.
        settings = nvfp4_settings(variables, {}, Report())
        side.quantizers.append(
            {key: value for key, value in settings.items() if key.startswith("weight 4/6")}
        )
    return side


def _layers(
    launch: Launch, document: Document | None, expected: str | None, shapes: ModelShapes, report: Report
) -> TrainerLayers | None:
    named = launch.value(_FILE_FLAG)
    if named and not (document := document or _named_file(named, launch)):
        problem = "only a shell knows the precision file's path" if "$" in named else f"{named} was not found"
        report.note(f"The trainer's layers were not checked: {problem}. Pass it as --te-config.")
        return None
    file = PrecisionFile(document, report) if document else None
    if not launch.has(*_PRECISION_FLAGS):
        if file is None:
            report.note("The trainer's layers were not checked: give its flags and --te-config.")
            return None
        return match_layers(launch, file, expected or "nvfp4", shapes, report)
    outer = "bf16"
    if launch.has("--fp4-format"):
        outer = launch.choice("--fp4-recipe") or "nvfp4"
    elif launch.has("--fp8-format"):
        outer = launch.choice("--fp8-recipe") or "delayed"
    return match_layers(launch, file, outer, shapes, report)


def _named_file(name: str, launch: Launch) -> Document | None:
    text = launch.files.get(name)
    if name.startswith("base64:"):  # miles' way to pass a file
        try:
            text, name = base64.b64decode(name.removeprefix("base64:")).decode(), _FILE_FLAG
        except ValueError:
            raise InputError(
                f"{launch.source}: {_FILE_FLAG} holds damaged base64. Pass --te-config."
            ) from None
    if text is not None:
        return parse_yaml(text, name, allow_blank_values=True)
    path = launch.locate(name)
    return read_yaml(path, allow_blank_values=True) if path else None


def _recipes_in_use(
    layers: TrainerLayers | None, side: Side, expected: str | None
) -> list[tuple[str, dict[str, Any]]]:
    if layers is None or side.formats is None:
        return [(expected, {})] if expected else []
    found = []
    for linear, number_format in side.formats.items():
        recipe = layers.matches[linear]
        attributes = recipe.recipe_attrs if recipe and recipe.applies_inside(layers.outer_format) else None
        if (number_format, attributes or {}) not in found:
            found.append((number_format, attributes or {}))
    return found


def _report_flags(launch: Launch, layers: TrainerLayers, variables: Variables | None, report: Report) -> None:
    switched_on = launch.has("--first-last-layers-bf16")
    for flag in _COUNT_FLAGS:
        if switched_on and not launch.has(flag):
            report.warning(
                "bf16-ends",
                f"{flag} is omitted. Megatron then keeps 1 layer in BF16 there, and miles' converter 0. "
                "Give the count to both.",
            )
        elif not switched_on and launch.number(flag, default=0, least=0):
            report.error("bf16-ends", f"{flag} does nothing without --first-last-layers-bf16. Add that flag.")
    if layers.outer_format == "bf16" and any(
        recipe and recipe.format != "bf16" and not recipe.applies_inside("bf16")
        for recipe in layers.matches.values()
    ):
        report.error(
            "no-global-format",
            "The precision file only overrides a global format, and the flags set none, so the trainer stays "
            "in BF16. Add --fp4-format e2m1 (or, for MXFP8, --fp8-format e4m3 --fp8-recipe mxfp8).",
        )
    if launch.number("--num-layers", default=layers.layers) != layers.layers:
        report.error(
            "layer-count",
            f"--num-layers is {launch.value('--num-layers')}, but the model has {layers.layers}, so "
            "Megatron's layer numbers are not the checkpoint's. Check --model; a HybridModel needs this "
            "package's plugin.",
        )
    one_dimensional = "NVTE_NVFP4_DISABLE_2D_QUANTIZATION"
    if (
        launch.has("--fp4-param-gather")
        and variables
        and variables.exactly_one(one_dimensional, "TransformerEngine")
    ):
        report.error(
            "param-gather", "--fp4-param-gather needs 16x16 weight blocks, and these are 1x16. Drop it."
        )


def _expert_shards(launch: Launch) -> Setting | None:
    own, shared = "--expert-tensor-parallel-size", "--tensor-model-parallel-size"
    spellings = {"1": f"{own} 1"}
    if launch.has(own):
        return Setting(str(launch.number(own, default=1)), own, spellings)
    if launch.has(shared):
        return Setting(str(launch.number(shared, default=1)), f"{own} defaults to {shared}", spellings)
    return None
