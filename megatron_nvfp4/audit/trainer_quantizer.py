"""What TransformerEngine's quantizers would do under a set of variables and `recipe_attrs`."""

from collections.abc import Mapping
from typing import Any

from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.side import Setting, Settings
from megatron_nvfp4.audit.variables import Variables
from megatron_nvfp4.targets.transformer_engine import FAST_ERROR, FAST_MATH, FIELD_VARIABLES

_READER = "TransformerEngine"
_SCOPES = ("none", "weights", "activations", "all")
_BACKWARD_MODES = ("dequantized", "high_precision")
_READ_ONLY_BY_CONSTRUCTOR = ("disable_rht", "disable_stochastic_rounding", "disable_2d_quantization")


def backward_setting(variables: Variables, attributes: Mapping[str, Any]) -> Settings:
    name = FIELD_VARIABLES["backward_override"]
    value, origin = variables.one_of(name, _BACKWARD_MODES, "quantized", _READER), variables.origin(name)
    if "backward_override" in attributes:
        value, origin = attributes["backward_override"] or "quantized", "recipe_attrs"
    return {"backward pass": Setting(value, origin, {mode: f"{name}={mode}" for mode in _BACKWARD_MODES})}


def report_ignored_attributes(
    attributes: Mapping[str, Any], variables: Variables | None, report: Report
) -> None:
    for field in _READ_ONLY_BY_CONSTRUCTOR:
        name = FIELD_VARIABLES[field]
        wanted = _is_on(attributes.get(field))
        if field in attributes and (variables is None or variables.exactly_one(name, _READER) != wanted):
            report.add(
                "warning" if variables is None else "error",
                "recipe-attrs",
                f"recipe_attrs sets {field}, but Megatron applies it after TransformerEngine has derived its "
                f"quantizers, so it does nothing. Set {name}={int(wanted)}.",
            )
    for field in attributes.keys() - {*FIELD_VARIABLES, "fp4_format", "fp8_format", "fp8_dpa", "fp8_mha"}:
        report.warning(
            "recipe-attrs",
            f"recipe_attrs sets {field}, which is no field of NVFP4BlockScaling and is ignored. "
            f"The fields are {', '.join(FIELD_VARIABLES)}.",
        )


def nvfp4_settings(variables: Variables, attributes: Mapping[str, Any], report: Report) -> Settings:
    def switch(name: str, on: str = "on", off: str = "off", field: str = "") -> Setting:
        if field in attributes:
            return Setting(on if _is_on(attributes[field]) else off, f"recipe_attrs.{field}")
        value = on if variables.exactly_one(name, _READER) else off
        return Setting(value, variables.origin(name), {on: f"{name}=1", off: f"{name}=0"})

    def choice(field: str, choices: tuple[str, ...], default: str) -> tuple[str, str]:
        if field in attributes:
            return str(attributes[field]), f"recipe_attrs.{field}"
        name = FIELD_VARIABLES[field]
        return variables.one_of(name, choices, default, _READER), variables.origin(name)

    def scoped(field: str, default: str, operand: str, on: str, off: str) -> Setting:
        scope, origin = choice(field, _SCOPES, default)
        other = "weights" if operand == "activations" else "activations"
        name = FIELD_VARIABLES[field]
        beside_other = {on: f"{name}=all", off: f"{name}={other}"}
        alone = {on: f"{name}={operand}", off: f"{name}=none"}
        own, joint = (beside_other, alone) if scope in ("all", other) else (alone, beside_other)
        return Setting(on if scope in ("all", operand) else off, origin, own, joint_spellings=joint)

    per_token = FIELD_VARIABLES["row_scaled_activation"]
    settings = backward_setting(variables, attributes) | {
        "activation scales": switch(per_token, "per_token", "per_tensor", "row_scaled_activation"),
        "weight blocks": switch(FIELD_VARIABLES["disable_2d_quantization"], "1x16", "16x16"),
        "quantizer fast math": switch(FAST_MATH),
    }
    mode, mode_origin = choice("nvfp4_4over6_err_mode", ("MAE", "MSE"), "MAE")
    mode_spellings = {name: f"{FIELD_VARIABLES['nvfp4_4over6_err_mode']}={name}" for name in ("MAE", "MSE")}
    for operand in ("weight", "activation"):
        settings[f"{operand} 4/6"] = scoped("nvfp4_4over6", "none", f"{operand}s", "on", "off")
        if settings[f"{operand} 4/6"].value == "on":
            bound = scoped("nvfp4_4over6_e4m3_use_256", "all", f"{operand}s", "256", "448")
            settings[f"{operand} 4/6 bound"] = bound
            settings[f"{operand} 4/6 error mode"] = Setting(mode.upper(), mode_origin, mode_spellings)
            settings[f"{operand} 4/6 fast error"] = switch(FAST_ERROR)
    _report_combinations(settings, variables, report)
    return settings


def _report_combinations(settings: Settings, variables: Variables, report: Report) -> None:
    per_token = settings["activation scales"].value == "per_token"
    searches = settings["activation 4/6"].value == "on"
    hadamard = FIELD_VARIABLES["disable_rht"]
    if not variables.exactly_one(hadamard, _READER) and (per_token or searches):
        report.error(
            "hadamard",
            f"The Hadamard transform (RHT) is on ({variables.origin(hadamard)}), and TransformerEngine "
            f"refuses it with per-token scales or 4/6 on activations once the job runs. Set {hadamard}=1.",
        )
    variables.exactly_one(FIELD_VARIABLES["disable_stochastic_rounding"], _READER)
    backward = settings["backward pass"]
    if backward.value == "quantized":
        consequence = "so gradients are 4-bit and do not belong to the function that ran"
        if per_token and searches:
            consequence = "which TransformerEngine cannot run with per-token scales and 4/6"
        report.add(
            "error" if per_token and searches else "warning",
            "quantized-backward",
            f"The backward pass is quantized ({backward.origin}), {consequence}. "
            f"Set {backward.spellings['dequantized']}.",
        )


def _is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "on", "yes", "1")
