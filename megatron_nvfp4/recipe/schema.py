"""The keys of a recipe file. Validation and the published JSON Schema both come from these models."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.files.settings import AnyCase, FirstVersion, MaybeQuoted
from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.recipe.layout import CACHE, CACHE_PARTS, LEAF_MODULES, MODULE_GROUPS
from megatron_nvfp4.recipe.precision import FourOverSix, Precision

RECIPE_VERSION = 1
MODULE_NAMES = (*MODULE_GROUPS, *LEAF_MODULES, CACHE, *CACHE_PARTS)


def _switch_or_settings(value: Any) -> Any:
    word = str(value).strip().lower()
    if word in ("on", "true", "yes"):
        return {}
    return None if word in ("off", "false", "no", "none") else value


def _module_names(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list) and value else [value]
    names = [name.strip().lower() for item in items for name in str(item).split(",")]
    for name in names:
        if name not in MODULE_NAMES:
            raise InputError(f"'{name}' is not a module. {suggest(name, MODULE_NAMES)}")
    return tuple(dict.fromkeys(names))


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_left_out(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class FourOverSixSettings(_Section):
    error: Annotated[Literal["mae", "mse"], AnyCase] = Field("mse", description="Picks between 4 and 6.")
    e4m3_max: Annotated[Literal[256, 448], MaybeQuoted] = Field(
        256, description="The block scale that the largest value maps to. 256 leaves it room to choose 4."
    )
    fast_error: bool = Field(False, description="Measure the error before undoing the outer scale.")


class FourOverSixSection(FourOverSixSettings):
    apply_to: Annotated[Literal["weights", "activations", "all"], AnyCase] = Field(
        "all", description="Which operands use Four Over Six."
    )
    weights: FourOverSixSettings | None = Field(None, description="Settings that differ for weights.")
    activations: FourOverSixSettings | None = Field(None, description="Settings that differ for activations.")

    def for_operand(self, operand: Literal["weights", "activations"]) -> FourOverSix | None:
        own = getattr(self, operand)
        if self.apply_to not in (operand, "all"):
            if own is not None:
                raise InputError(
                    f"four_over_six has settings for {operand}, but applies to {self.apply_to} only. "
                    f"Set 'apply_to: all' or '{operand}: null'."
                )
            return None
        shared = self.model_dump(include=set(FourOverSixSettings.model_fields))
        return FourOverSix(**shared | (own.model_dump(exclude_unset=True) if own else {}))


class PrecisionSection(_Section):
    format: Annotated[Literal["nvfp4", "mxfp8"], AnyCase] = Field(description="The number format.")
    activations: Annotated[Literal["per_token", "per_tensor", "bf16"], AnyCase] = Field(
        "per_token", description="What one outer activation scale covers. bf16 quantizes weights only."
    )
    weight_block: Annotated[Literal["1x16", "16x16"], AnyCase] = Field(
        "1x16", description="The weights that share a block scale (NVFP4)."
    )
    four_over_six: Annotated[
        FourOverSixSection | None,
        BeforeValidator(
            _switch_or_settings, json_schema_input_type=FourOverSixSection | bool | Literal["on", "off"]
        ),
    ] = Field(None, description="Each block maps its maximum to 4 or 6, whichever errs less. Left out: off.")
    backward: Annotated[Literal["dequantized", "high_precision"], AnyCase] = Field(
        "dequantized", description="The operands of the BF16 backward pass."
    )

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        if self.format == "mxfp8" and self.four_over_six:
            raise InputError("Four Over Six is for NVFP4. With mxfp8, set 'four_over_six: null'.")
        if self.format == "mxfp8" and self.weight_block != "1x16":
            raise InputError("MXFP8 blocks are always 32 values long. Set 'weight_block: null'.")
        if self.activations == "bf16" and self.four_over_six and self.four_over_six.apply_to == "activations":
            raise InputError(
                "four_over_six applies to activations only, but they are BF16. Set 'four_over_six: null'."
            )
        self.build("")
        return self

    def build(self, name: str) -> Precision:
        search, weights_only = self.four_over_six, self.activations == "bf16"
        return Precision(
            name=name,
            format=self.format,
            activations="per_token" if self.format == "mxfp8" and not weights_only else self.activations,
            weight_block=self.weight_block,
            weight_four_over_six=search.for_operand("weights") if search else None,
            activation_four_over_six=search.for_operand("activations")
            if search and not weights_only
            else None,
            backward=self.backward,
        )


class RuleSection(_Section):
    precision: Annotated[str, AnyCase] = Field(description="bf16, or a name under 'precisions'.")
    modules: Annotated[
        tuple[str, ...] | None,
        PlainValidator(
            _module_names,
            json_schema_input_type=Literal[MODULE_NAMES] | list[Literal[MODULE_NAMES]],
        ),
    ] = Field(None, description="One module or a list. Left out: all but kv_cache.")
    layers: Annotated[
        LayerSelection | None,
        PlainValidator(LayerSelection.parse, json_schema_input_type=int | str | list[int | str]),
    ] = Field(
        None,
        description="Global and zero-based. Left out: every decoder layer.",
        examples=["0-3,10", "first 2", "last 15%", -1, "all", "mtp"],
    )
    rule: Annotated[str | None, AnyCase] = Field(
        None, description="A registered Python rule that narrows the selection."
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments for the Python rule.")
    optional: bool = Field(False, description="Allow this rule to match nothing.")

    @model_validator(mode="after")
    def _options_need_a_rule(self) -> Self:
        if self.options and not self.rule:
            raise InputError("'options' go to a Python rule. Add 'rule: NAME', or remove them.")
        return self


class RecipeFile(_Section):
    model_config = ConfigDict(title="megatron_nvfp4 recipe")

    version: FirstVersion = Field(1, description="The version of this file format.")
    name: str | None = Field(None, description="Left out: the file's name. Not inherited.")
    description: str = Field("", description="One line about the recipe. Not inherited.")
    extends: str | None = Field(None, description="A shipped recipe's name, or a path from this file.")
    precisions: dict[str, PrecisionSection] = Field({}, description="Named ways to quantize a module.")
    rules: list[RuleSection] = Field([], description="A later rule wins. What no rule names is BF16.")


def json_schema() -> dict[str, Any]:
    """The schema of one file. It may be a difference, so a precision needs no key, and null is allowed."""
    schema = RecipeFile.model_json_schema()
    del schema["$defs"]["PrecisionSection"]["required"]
    null = {"type": "null"}
    for section in (schema, *schema["$defs"].values()):
        for name, key in section["properties"].items():
            key.pop("title", None)
            if name in section.get("required", ()):
                continue
            notes = {word: key.pop(word) for word in ("description", "default", "examples") if word in key}
            if isinstance(key.get("additionalProperties"), dict):
                key["additionalProperties"] = {"anyOf": [key["additionalProperties"], null]}
            choices = [choice for choice in key.get("anyOf", [key]) if choice != null]
            section["properties"][name] = {**notes, "anyOf": [*choices, null]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
