"""What a checkpoint's JSON files declare."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.side import Formats, audited_linears, describe_linears
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.text import read_json_object
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.shapes import Linear, ModelShapes
from megatron_nvfp4.recipe import Recipe
from megatron_nvfp4.recipe.loading import recipe_from_yaml
from megatron_nvfp4.targets.checkpoint import RECORD_KEY, RECORD_VERSION
from megatron_nvfp4.targets.exclusions import Exclusions

_FILE_NAMES = ("config.json", "hf_quant_config.json")


class _Layer(BaseModel):
    quant_algo: str


class _Group(BaseModel):
    input_activations: Any = None


class Declaration(BaseModel):
    """`quantization_config` of config.json, or `quantization` of hf_quant_config.json."""

    quant_method: str = "modelopt"
    quant_algo: str | None = None
    excluded: list[str] | None = Field(
        None,
        validation_alias=AliasChoices(
            "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"
        ),
    )
    quantized_layers: dict[str, _Layer] = {}
    config_groups: dict[str, _Group] | None = None
    group_size: int | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Any = None

    @property
    def algorithm(self) -> str:
        return (self.quant_algo or self.quant_method).upper()

    def formats(
        self, shapes: ModelShapes, engine: str, linears: list[Linear] | None = None
    ) -> Formats | None:
        """What `engine` takes each linear for. None for a layout that this audit does not read."""
        linears = audited_linears(shapes) if linears is None else linears
        if self.algorithm == "MIXED_PRECISION":
            return {linear: _format_of(self.algorithm_of(linear)) for linear in linears}
        if self.quant_algo is None and self.algorithm != "MXFP8":
            return None
        exclusions = Exclusions(self.excluded or [], shapes)
        in_sglang = exclusions.by_path if self.algorithm == "MXFP8" else exclusions.in_sglang
        spares = exclusions.in_vllm if engine == "vllm" else in_sglang
        return {linear: "bf16" if spares(linear) else _format_of(self.algorithm) for linear in linears}

    def expert_algorithms(self, shapes: ModelShapes) -> set[str]:
        if self.algorithm != "MIXED_PRECISION":
            return {self.algorithm}
        return {self.algorithm_of(linear) for linear in shapes.linears if linear.routed} - {"BF16"}

    def algorithm_of(self, linear: Linear) -> str:
        """Of a linear that no exclusion spares."""
        if self.algorithm != "MIXED_PRECISION":
            return self.algorithm
        entry = self.quantized_layers.get(linear.engine_name) or self.quantized_layers.get(linear.name_of(0))
        return entry.quant_algo.upper() if entry else "BF16"


def _format_of(algorithm: str) -> str:
    return "nvfp4" if "FP4" in algorithm and "MX" not in algorithm else algorithm.lower()


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    folder: Path | None
    declaration: Declaration | None
    """None: the weights are not quantized."""
    quantized_kv_cache: bool
    recipe: Recipe | None
    """The one that this package's export recorded."""


def read_checkpoint(paths: Sequence[Path], shapes: ModelShapes, report: Report) -> Checkpoint | None:
    """None for a checkpoint of another model, whose every layer would be one more finding."""
    found: dict[str, Declaration] = {}
    recipe = None
    for path in _json_files(paths):
        content = read_json_object(path)
        if "model_type" in content:
            if not _check_model(path, content, shapes, report):
                return None
            text_config = content.get("text_config")
            inner = text_config.get("quantization_config") if isinstance(text_config, dict) else None
            kind, section = "config.json", content.get("quantization_config") or inner
        elif "quantization" in content or "quant_algo" in content:
            kind, section = "hf_quant_config.json", content.get("quantization", content)
        else:
            raise InputError(
                f"{path} is neither a config.json nor an hf_quant_config.json. Check --checkpoint."
            )
        if section is None:
            continue
        if not isinstance(section, dict):
            raise InputError(f"{path}: the quantization settings must be a JSON object.")
        found[kind] = validate(Document(section, {(): str(path)}), Declaration)
        recipe = recipe or _recorded_recipe(section.get(RECORD_KEY) or content.get(RECORD_KEY), path, report)

    # Engines prefer config.json.
    declarations = [found[name] for name in _FILE_NAMES if name in found]
    if len(declarations) == 2:
        _report_two_declarations(*declarations, shapes=shapes, report=report)
    return Checkpoint(
        folder=next((path for path in paths if path.is_dir()), None),
        declaration=next(iter(declarations), None),
        quantized_kv_cache=any(each.kv_cache_scheme or each.kv_cache_quant_algo for each in declarations),
        recipe=recipe,
    )


def _json_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        if path.is_dir():
            inside = [path / name for name in _FILE_NAMES if (path / name).exists()]
            if not inside:
                raise InputError(f"{path} holds no config.json or hf_quant_config.json. Check --checkpoint.")
            files += inside
            continue
        files.append(path)
        # Its partner counts too, also where both carry a prefix: NAME.config.json.
        own, other = _FILE_NAMES[::-1] if path.name.endswith(_FILE_NAMES[1]) else _FILE_NAMES
        partner = path.parent / f"{path.name.removesuffix(own)}{other}"
        if path.name.endswith(own) and partner.is_file():
            files.append(partner)
    return list(dict.fromkeys(files))


def _recorded_recipe(record: Any, path: Path, report: Report) -> Recipe | None:
    if record is None:
        return None
    if (
        not isinstance(record, dict)
        or str(record.get("version")) != str(RECORD_VERSION)
        or "recipe" not in record
    ):
        report.note(f"The recipe recorded in {path} has a form that this release does not read.")
        return None
    return recipe_from_yaml(str(record["recipe"]), f"the recipe in {path}")


def _check_model(path: Path, config: dict[str, Any], shapes: ModelShapes, report: Report) -> bool:
    try:
        theirs = describe_model(config)
    except InputError:
        report.note(f"{path} does not describe a whole model, so it was not compared with --model.")
        return True
    same = (theirs.layout.layers, theirs.parameters) == (shapes.layout.layers, shapes.parameters)
    if not same:
        report.error(
            "other-model",
            f"{path} is a {theirs.model_type} of {theirs.parameters:,} parameters, and --model a "
            f"{shapes.model_type} of {shapes.parameters:,}, so the checkpoint was not audited. Give the "
            "model's own.",
        )
    return same


def _report_two_declarations(*declarations: Declaration, shapes: ModelShapes, report: Report) -> None:
    first, second = (each.formats(shapes, "sglang") for each in declarations)
    if first is None or second is None:
        return
    algorithms = [each.algorithm for each in declarations]
    differing = [linear for linear in first if first[linear] != second[linear]]
    if differing or algorithms[0] != algorithms[1]:
        what = (
            describe_linears(differing, shapes) if differing else f"quant_algo ({' and '.join(algorithms)})"
        )
        report.error(
            "checkpoint-files",
            f"config.json and hf_quant_config.json disagree on {what}. Engines follow the first and other "
            "tools the second. Make them equal, or export again.",
        )
