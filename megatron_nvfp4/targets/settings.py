"""What `emit` takes and gives."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import Precision, PrecisionPlan
from megatron_nvfp4.targets.limits import ATTENTION_GROUPS, Engine

RECIPE_VARIABLE = "MEGATRON_NVFP4_RECIPE"
# Chooses the back end wherever it is left to `auto`.
BACKEND_VARIABLE = "MEGATRON_NVFP4_BACKEND"
BITWISE_VARIABLE = "MEGATRON_NVFP4_BITWISE"
# Marks a framework's job. Its engines quantize without a flag, and need digests with their first update.
ROLLOUT_VARIABLE = "MEGATRON_NVFP4_ROLLOUT"
# Tells `audit` whose variables these are: SGLang and vLLM read FlashInfer's alike.
ENGINE_VARIABLE = "MEGATRON_NVFP4_ENGINE"

_SWITCH = {"1": True, "true": True, "0": False, "false": False, "": False}


def is_switched_on(name: str, variables: Mapping[str, str]) -> bool:
    written = variables.get(name, "")
    if (value := _SWITCH.get(written.strip().lower())) is None:
        raise InputError(f"{name} is '{written}'. Set it to 1 or 0.")
    return value


@dataclass(frozen=True, kw_only=True)
class Request:
    plan: PrecisionPlan
    shapes: ModelShapes
    engine_gpus: int = 1
    attention_groups: int = 1
    """Of SGLang's data-parallel attention."""
    pipeline_stages: int | None = None
    """The trainer's. None: the settings must be right for any number."""
    plugin: bool = False
    bitwise: bool | None = False
    """None: in an engine with the plugin, if it can."""
    folder: PurePath = field(default_factory=PurePath)
    """Where the files will lie, for the flags that name them."""
    recipe_file: PurePath | None = None
    """The user's own, to be named instead of a resolved copy among the files."""

    def engine(self, kind: str) -> Engine:
        return Engine(kind, self.engine_gpus, {ATTENTION_GROUPS: self.attention_groups})


@dataclass(frozen=True, kw_only=True)
class Settings:
    env: dict[str, str] = field(default_factory=dict)
    args: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Where the target will not compute exactly what the recipe says."""

    def __add__(self, other: "Settings") -> "Settings":
        return Settings(
            env=self.env | other.env,
            args=self.args + other.args,
            files=self.files | other.files,
            notes=self.notes + other.notes,
            warnings=self.warnings + other.warnings,
        )

    def named_files(self) -> dict[str, str]:
        """Those that a flag or a variable points to."""
        words = [*self.args, *self.env.values()]
        return {name: text for name, text in self.files.items() if any(name in word for word in words)}

    def to_shell(self, *, write_files: bool) -> str:
        """Bash that exports the variables, fills RECIPE_ARGS and can write the files that those name."""
        lines = [f"# {' '.join(note.split())}" for note in self.notes]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.env.items()]
        for name, text in self.named_files().items() if write_files else ():
            end = "END"
            while end in text.splitlines():
                end += "_"
            lines += [f"cat > {shlex.quote(name)} <<'{end}'", text.removesuffix("\n"), end]
        flags = "".join(
            f"{'\n  ' if word[:2] in ('--', '++') else ' '}{shlex.quote(word)}" for word in self.args
        )
        return "\n".join([*lines, f"RECIPE_ARGS=({flags}\n)\n"])


def single_precision(plan: PrecisionPlan, *, forward_only: bool, remedy: str = "") -> Precision | None:
    """The plan's one quantized precision, for a target whose settings cover its whole process."""
    in_use = plan.precisions()
    quantized = [precision for precision in plan.recipe.precisions if precision in in_use]
    distinct = {
        replace(p, name="", backward="dequantized" if forward_only else p.backward) for p in quantized
    }
    if len(distinct) > 1:
        names = " and ".join(f"'{precision.name}'" for precision in quantized)
        raise InputError(
            f"The precisions {names} differ, and one setting covers every layer. {remedy}".strip()
        )
    return next(iter(quantized), None)
