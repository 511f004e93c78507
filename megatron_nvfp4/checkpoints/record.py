"""The file that says, inside a Megatron checkpoint, which recipe trained it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import read_versioned_json
from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.recipe.definition import Recipe
from megatron_nvfp4.recipe.loading import recipe_from_yaml
from megatron_nvfp4.recipe.plan import PrecisionPlan

RECORD_NAME = "megatron_nvfp4.json"
RECORD_VERSION = 1


@dataclass(frozen=True)
class Record:
    recipe: Recipe
    # The settings of each quantized module, since a rule written in Python can change under its name.
    quantized: dict[str, Any]
    progress: dict[str, int]
    run: dict[str, Any]
    """What else `train` needs to continue the same run."""


def write_record(
    checkpoint: Path,
    plan: PrecisionPlan,
    progress: dict[str, int] | None = None,
    run: dict[str, Any] | None = None,
) -> None:
    content = {
        "version": RECORD_VERSION,
        "recipe": plan.recipe.to_yaml(),
        "progress": progress or {},
        "run": run or {},
        "quantized": _quantized_modules(plan),
    }
    write_atomically(checkpoint / RECORD_NAME, json.dumps(content))


def read_record(checkpoint: Path) -> Record | None:
    """None for a plain Megatron checkpoint."""
    path = checkpoint / RECORD_NAME
    if not path.exists():
        return None
    content = read_versioned_json(path, RECORD_VERSION)
    if missing := {"recipe", "quantized", "progress"} - set(content):
        raise InputError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}. Use another checkpoint.")
    recipe = recipe_from_yaml(content["recipe"], str(path))
    return Record(recipe, content["quantized"], content["progress"], content.get("run", {}))


def refuse_other_recipe(checkpoint: Path, plan: PrecisionPlan) -> None:
    """Recipes that differ in name or wording alone are the same recipe."""
    record, now = read_record(checkpoint), _quantized_modules(plan)
    if record is not None and record.quantized != now:
        module = next(name for name in record.quantized | now if record.quantized.get(name) != now.get(name))
        raise InputError(
            f"{checkpoint} was trained under recipe '{record.recipe.name}', and '{plan.recipe.name}' "
            f"computes something else (first in {module}). Use the earlier recipe, or pass --change-recipe "
            "if this is meant."
        )


def _quantized_modules(plan: PrecisionPlan) -> dict[str, Any]:
    return {
        f"{'mtp' if site.mtp else 'layers'}.{site.layer}.{site.module}": {
            key: value for key, value in asdict(precision).items() if key != "name"
        }
        for site, precision in (*plan.items(), *plan.cache_items())
        if precision.quantized
    }
