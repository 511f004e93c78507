"""The file that says, inside a Megatron checkpoint, which recipe trained it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_nvfp4._atomic_files import write_atomically
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.recipe.definition import Recipe
from megatron_nvfp4.recipe.loading import recipe_from_yaml
from megatron_nvfp4.recipe.plan import PrecisionPlan
from megatron_nvfp4.recipe.text_file import read_versioned_json

RECORD_NAME = "megatron_nvfp4.json"
RECORD_VERSION = 1
LATEST_NAME = "latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Record:
    recipe: Recipe
    # The settings of each quantized module, since a rule written in Python can change under its name.
    quantized: dict[str, Any]
    progress: dict[str, int]


def write_record(checkpoint: Path, plan: PrecisionPlan, progress: dict[str, int] | None = None) -> None:
    content = {
        "version": RECORD_VERSION,
        "recipe": plan.recipe.to_yaml(),
        "progress": progress or {},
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
    return Record(recipe_from_yaml(content["recipe"], str(path)), content["quantized"], content["progress"])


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


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def latest_checkpoint(root: Path) -> Path | None:
    """Follows Megatron's marker file. A checkpoint's own folder stands for itself."""
    if (root / "metadata.json").exists():
        return root
    if not (root / LATEST_NAME).exists():
        return None
    latest = (root / LATEST_NAME).read_text(errors="replace").strip()
    folder = iteration_folder(root, int(latest)) if latest.isdecimal() else root / "release"
    if not folder.is_dir():
        raise InputError(
            f"{root / LATEST_NAME} says '{latest[:20]}', but there is no {folder}. Correct that file."
        )
    return folder


def named_checkpoint(path: Path) -> Path | None:
    """The one that a user means by a run's folder, by its checkpoints folder, or by a checkpoint."""
    return latest_checkpoint(path) or latest_checkpoint(path / "checkpoints")


def _quantized_modules(plan: PrecisionPlan) -> dict[str, Any]:
    return {
        f"{'mtp' if site.mtp else 'layers'}.{site.layer}.{site.module}": {
            key: value for key, value in asdict(precision).items() if key != "name"
        }
        for site, precision in plan.items()
        if precision.quantized
    }
