"""What an ablation runs, and where in its folder each part lies."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.bundled import bundled_folder
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.output.run_folder import RunFolder, folder_name
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.rl.setup.layout_check import check_layout
from megatron_nvfp4.rl.setup.preflight import with_absolute_paths
from megatron_nvfp4.study.ablate.stored import Manifest

DEFAULT_SEEDS = 5
REFERENCE = "bf16"
PUBLISHED_DESIGN = (
    REFERENCE,
    "mxfp8",
    "nvfp4-baseline",
    "nvfp4-rl-no-per-token",
    "nvfp4-rl-no-dequantized-backward",
    "nvfp4-rl-no-four-over-six",
    "nvfp4-rl-no-bf16-tail",
    "nvfp4-rl",
    "nvfp4-w4a16",
)
_MANIFEST = "ablation.json"
# These change no curve, or differ between the runs by design.
_FREE_SETTINGS = {"recipe", "checkpoints", "tracking", "job"}


@dataclass(frozen=True)
class Arm:
    """One recipe's part of the ablation."""

    plan: PrecisionPlan
    folder: Path

    @property
    def name(self) -> str:
        return self.plan.recipe.name

    @property
    def recipe_file(self) -> Path:
        return self.folder / "recipe.yaml"

    @property
    def gradient_file(self) -> Path:
        return self.folder / "gradient.json"

    def run_folder(self, seed: int) -> RunFolder:
        return RunFolder(self.folder / f"seed-{seed}")

    def divergence_file(self, seed: int) -> Path:
        return self.run_folder(seed).path / "diverged.txt"


@dataclass(frozen=True)
class Design:
    config: RunConfig
    shapes: ModelShapes
    arms: list[Arm]
    """The first is BF16."""
    seeds: range
    folder: Path

    @property
    def start(self) -> Path:
        return self.folder / "start"

    @property
    def unused_folder(self) -> Path:
        """For a run that writes nothing."""
        return self.folder / "unused"

    def has_ended(self, arm: Arm, seed: int) -> bool:
        metrics = arm.run_folder(seed).metrics
        steps = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        return steps >= self.config.steps or arm.divergence_file(seed).exists()

    @property
    def settings(self) -> dict[str, Any]:
        """Shipped files go by their short names, so that the folder can move to another installation."""
        settings = self.config.model_dump(exclude=_FREE_SETTINGS)
        for key in ("model", "prompts"):
            if settings[key] and Path(settings[key]).is_relative_to(
                shipped := bundled_folder("configs").resolve()
            ):
                settings[key] = str(Path(settings[key]).relative_to(shipped.parent))
        return settings

    def write(self) -> None:
        manifest = Manifest(settings=self.settings, recipes=[], seeds=len(self.seeds))
        if not (self.folder / _MANIFEST).exists():  # first of all, since it marks the folder as an ablation's
            manifest.write(self.folder / _MANIFEST)
        for arm in self.arms:
            arm.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(arm.recipe_file, arm.plan.recipe.to_yaml())
            manifest.recipes.append(arm.folder.name)
        manifest.write(self.folder / _MANIFEST)


def design_ablation(config: RunConfig, recipes: Sequence[str], seeds: int | None, out: Path) -> Design:
    """An ablation in `out` keeps its recipes and seeds, and can gain more. Nothing else can change."""
    if config.engine.kind != "builtin":
        raise InputError("A server cannot change its recipe between runs. Set engine.kind=builtin.")
    if config.bitwise == "auto":  # it would remove the mismatch of some recipes, and not that of others
        config = config.model_copy(update={"bitwise": False})
    ranks, out = int(os.environ.get("WORLD_SIZE", "1")), out.absolute()
    earlier = _earlier_manifest(out)
    kept = [str(out / "recipes" / name / "recipe.yaml") for name in earlier.recipes] if earlier else []
    count = max(seeds or 0, earlier.seeds if earlier else 0) or DEFAULT_SEEDS
    if config.seed + count > 2**31:
        raise InputError(f"Seeds from {config.seed} on would pass 2^31 - 1. Set a lower seed.")
    arms: dict[str, Arm] = {}
    for recipe in (REFERENCE, *([*kept, *recipes] or PUBLISHED_DESIGN)):
        shapes, plan = check_layout(config.model_copy(update={"recipe": recipe}), ranks)
        name = folder_name(plan.recipe)
        if arms.setdefault(name, Arm(plan, out / "recipes" / name)).plan.recipe.rules != plan.recipe.rules:
            raise InputError(f"The ablation has another recipe named '{name}'. Give {recipe} a new `name:`.")
    design = Design(
        with_absolute_paths(config), shapes, [*arms.values()], range(config.seed, config.seed + count), out
    )
    if earlier:
        _require_same_settings(earlier, design)
    return design


def _earlier_manifest(folder: Path) -> Manifest | None:
    if (folder / _MANIFEST).exists():
        return Manifest.read(folder / _MANIFEST)
    if RunFolder(folder).holds_run():
        raise InputError(f"{folder} holds a run of `train`. Give --out a new folder.")
    RunFolder(folder).check(resume=False)
    return None


def _require_same_settings(earlier: Manifest, design: Design) -> None:
    # Through the schema, so that a setting which a later release adds takes its default.
    stored = Document(earlier.settings | {"recipe": REFERENCE}, {(): str(design.folder / _MANIFEST)})
    before, now = (
        _flat(validate(stored, RunConfig).model_dump(exclude=_FREE_SETTINGS)),
        _flat(design.settings),
    )
    if changed := [key for key in before | now if before.get(key) != now.get(key)]:
        listed = "; ".join(f"{key}={before.get(key)}, not {now.get(key)}" for key in changed)
        raise InputError(f"{design.folder} holds an ablation with {listed}. Keep those, or use a new --out.")


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
