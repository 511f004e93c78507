"""What to probe, checked before torch is imported or a weight is downloaded."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_nvfp4.checkpoints.int4 import int4_group
from megatron_nvfp4.checkpoints.locate import named_checkpoint
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import has_weights
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.family import require_command
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan, load_recipe
from megatron_nvfp4.study.probe.text import read_sample
from megatron_nvfp4.targets.limits import Setup, require_within_limits


class ProbeWarning(UserWarning):
    """The probe runs, but its figures may not mean what was wanted."""


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    shapes: ModelShapes
    plans: dict[str, PrecisionPlan]
    written: dict[str, str]
    """How each recipe was named on the command line."""
    text_file: Path
    text: str
    windows: int
    window_tokens: int | None
    exact: bool


def read_request(
    model: str,
    recipes: Sequence[str],
    text_file: Path,
    *,
    windows: int = 4,
    window_tokens: int | None = None,
    exact: bool = False,
) -> Request:
    loaded = {written: load_recipe(written) for written in recipes}
    text = read_sample(text_file)
    shapes = _describe(model)
    distinct = {recipe: written for written, recipe in loaded.items()}
    names_clash = len({recipe.name for recipe in distinct}) < len(distinct)
    plans, names = {}, {}
    for recipe, written in distinct.items():
        name = written if names_clash else recipe.name
        plans[name], names[name] = plan_model(recipe, shapes), written
        require_within_limits(Setup(plan=plans[name], shapes=shapes))
        if any(site.mtp and precision.quantized for site, precision in plans[name].items()):
            warnings.warn(f"{name} quantizes MTP layers, which are not probed.", ProbeWarning, stacklevel=2)
    return Request(
        model=model,
        shapes=shapes,
        plans=plans,
        written=names,
        text_file=text_file,
        text=text,
        windows=windows,
        window_tokens=window_tokens,
        exact=exact,
    )


def _describe(model: str) -> ModelShapes:
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (unlike Path's methods, these never raise)
    bare = os.path.isdir(folder) and not has_weights(folder)  # noqa: PTH112
    if bare and named_checkpoint(folder):
        raise InputError(
            f"{model} is a training checkpoint. Run `export {model} OUT --recipe bf16`, and probe OUT."
        )
    shapes = describe_model(model)
    require_command("probe", shapes.model_type, shapes.family)
    declared = shapes.config.get("quantization_config")
    if (
        isinstance(declared, dict)
        and declared.get("quant_method", "fp8") != "fp8"
        and not int4_group(declared)
    ):
        raise InputError(
            f"{model} is already quantized, so there is no BF16 to compare with. Probe the original."
        )
    return shapes
