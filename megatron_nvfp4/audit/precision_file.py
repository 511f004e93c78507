"""Megatron's `--te-precision-config-file`, read as Megatron reads it."""

from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.errors import suggest
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.targets.name_patterns import NamePatterns


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ModuleRecipe(_Strict):
    fp8_quantization_recipe: Literal["mxfp8", "tensorwise", "blockwise", "custom"] | None = None
    fp4_quantization_recipe: Literal["nvfp4", "custom"] | None = None
    recipe_attrs: dict[str, Any] | None = None
    override_quantized_autocast: bool = True
    override_nonquantized_autocast: bool = False
    custom_recipe_factory: str | None = None
    fp8_format: str = "e4m3"
    tp_only_amax_red: bool = False
    inherit_model_init_context: bool = False
    fp8_param: bool = False
    fp4_param: bool = False

    @property
    def format(self) -> str:
        return self.fp4_quantization_recipe or self.fp8_quantization_recipe or "bf16"

    def applies_inside(self, outer_format: str) -> bool:
        return (
            self.override_nonquantized_autocast
            if outer_format == "bf16"
            else self.override_quantized_autocast
        )


class _Config(_Strict):
    transformer_engine_config_type: Literal["TEQuantizationParams"]
    training_recipe: ModuleRecipe
    evaluation_recipe: ModuleRecipe | None = None


class _Matcher(BaseModel):
    enabled: bool | None = None
    type: Literal["glob"]
    pattern: str
    config: str


class _Content(BaseModel):
    configs: dict[str, _Config]
    matchers: dict[str, _Matcher] | None = None


class PrecisionFile:
    def __init__(self, document: Document, report: Report) -> None:
        content = validate(document, _Content)
        self.source = document.place(())
        self._recipes: dict[str, ModuleRecipe] = {}
        if not content.matchers:
            report.error(
                "matcher-disabled",
                f"{self.source} has no 'matchers', so Megatron applies none of its configs. Add them.",
            )
        for name, matcher in (content.matchers or {}).items():
            if matcher.enabled is None:
                problem = "has no 'enabled: true', so Megatron drops it without a word. Add that line."
                report.error("matcher-disabled", document.describe(("matchers", name), problem))
            if not matcher.enabled:
                continue
            if (config := content.configs.get(matcher.config)) is None:
                problem = f"no config is named '{matcher.config}'. {suggest(matcher.config, content.configs)}"
                raise document.error(("matchers", name, "config"), problem)
            self._recipes.setdefault(matcher.pattern, config.training_recipe)
            if config.evaluation_recipe not in (None, config.training_recipe):
                problem = (
                    "differs from training_recipe, so log-probabilities taken in eval mode come from another "
                    "function than the one trained. Remove it."
                )
                path = ("configs", matcher.config, "evaluation_recipe")
                report.error("evaluation-recipe", document.describe(path, problem))
        self._patterns = NamePatterns(self._recipes)

    def first_pattern(self, module_path: str) -> str | None:
        patterns = self._patterns.worth_trying(module_path)
        return next((pattern for pattern in patterns if fnmatchcase(module_path, pattern)), None)

    def recipe_for(self, module_path: str) -> ModuleRecipe | None:
        pattern = self.first_pattern(module_path)
        return None if pattern is None else self._recipes[pattern]
