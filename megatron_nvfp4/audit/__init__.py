"""Works out what a trainer and a sampler would really compute, and reports where they differ."""

from collections.abc import Sequence
from pathlib import Path

from megatron_nvfp4.audit import compare, limits, sampler_flags
from megatron_nvfp4.audit.checkpoint.checks import check_contents, checkpoint_side
from megatron_nvfp4.audit.checkpoint.config import read_checkpoint
from megatron_nvfp4.audit.frameworks import sampler_launch, trainer_launch
from megatron_nvfp4.audit.frameworks.miles import is_miles
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.sampler import Sampler
from megatron_nvfp4.audit.side import Side, side_of_plan
from megatron_nvfp4.audit.trainer import trainer_side
from megatron_nvfp4.audit.variables import mentions_nvfp4
from megatron_nvfp4.files.yaml import read_yaml
from megatron_nvfp4.formats import FORMATS
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import Recipe
from megatron_nvfp4.targets.miles import SCALE_WARNING
from megatron_nvfp4.targets.settings import ROLLOUT_VARIABLE, is_switched_on


def audit(
    shapes: ModelShapes,
    *,
    recipe: Recipe | None = None,
    trainer: Launch | None = None,
    rollout: Launch | None = None,
    precision_file: Path | None = None,
    checkpoint_paths: Sequence[Path] = (),
    thorough: bool = False,
) -> Report:
    """What is not supplied is unknown, and is never the cause of an error."""
    report = Report()
    if not (trainer or rollout or precision_file or checkpoint_paths):
        report.warning(
            "no-input", "Nothing was audited. Give --trainer-env, --rollout-env, --te-config or --checkpoint."
        )
    in_miles = any(launch and is_miles(launch) for launch in (trainer, rollout))
    job = rollout
    trainer, rollout = trainer and trainer_launch(trainer), rollout and sampler_launch(rollout, shapes)
    for doubt in dict.fromkeys(doubt for launch in (trainer, rollout) if launch for doubt in launch.doubts):
        report.warning("script", doubt)
    sampler = Sampler(rollout, shapes, report) if rollout else None
    checkpoint = read_checkpoint(checkpoint_paths, shapes, report) if checkpoint_paths else None
    declaration = checkpoint.declaration if checkpoint else None

    sides = [side_of_plan(compare.RECIPE, plan_model(recipe, shapes), shapes)] if recipe else []
    stored = None
    if checkpoint:
        stored = checkpoint_side(checkpoint, sampler.engine if sampler else "sglang", shapes, report)
        # An engine that quantizes while loading decides the layers itself.
        decides = sampler and (sampler.online or sampler.recipe or "ignore" in sampler.options)
        requantized = sampler and sampler.recipe and declaration and declaration.algorithm == "FP8"
        if (declaration and not requantized) or not decides:
            sides.append(stored)
    hinted = any(mentions_nvfp4(launch.env) for launch in (trainer, sampler and sampler.launch) if launch)
    expected = _format_in(sides) or (
        "nvfp4" if (hinted and not recipe) or (sampler and sampler.online) else None
    )

    if trainer or precision_file:
        document = read_yaml(precision_file, allow_blank_values=True) if precision_file else None
        trained = trainer_side(trainer or Launch(source="the trainer"), document, expected, shapes, report)
        sides.insert(int(recipe is not None), trained)
        if trained.formats is not None:
            expected = _format_in(sides)
            _report_unquantized_trainer(trained, sampler, report)
    if sampler:
        sides.append(
            sampler.side(
                nvfp4=expected == "nvfp4",
                checkpoint=checkpoint,
                has_recipe=recipe is not None,
                has_trainer=trainer is not None,
            )
        )
        sampler_flags.check_method(sampler, sides, report)
        served = sampler.recipe or (checkpoint and checkpoint.recipe) or recipe
        limits.check_sampler(sampler, plan_model(served, shapes) if served else None, report)
        limits.check_policy(sampler, report)
        if job and is_switched_on(ROLLOUT_VARIABLE, ((trainer and trainer.env) or {}) | sampler.env):
            limits.check_framework(job, report)

    compare.compare_quantizers(sides, report, through_plugin=bool(sampler and sampler.plugin))
    compare.compare_layers(sides, shapes, report)
    compare.compare_caches(sides, report)
    if expected == "nvfp4":
        compare.compare_expert_shards(sides, report)
        if in_miles and sampler and not (sampler.plugin or sampler.online):
            report.warning("miles-quantizer", SCALE_WARNING)
        if sampler:
            sampler_flags.check_nvfp4_backend(sampler, report)
    if sampler and (formats := next((side.formats for side in reversed(sides) if side.formats), None)):
        sampler_flags.check_shared_expert_fusion(sampler, formats, report)
        sampler_flags.check_other_linears(sampler, sides[-1], formats, report)
    sampler_flags.check_kv_cache(sampler, bool(checkpoint and checkpoint.quantized_kv_cache), report)
    if checkpoint and stored:
        check_contents(checkpoint, stored, sides, sampler, shapes, report, thorough=thorough)

    _note_missing(trainer, sampler, bool(checkpoint_paths), report)
    if expected is None and not any(side.formats for side in sides):
        report.note("No input mentions NVFP4, so no quantizer settings were compared.")
    report.findings.sort(key=lambda finding: finding.severity)
    return report


def _format_in(sides: list[Side]) -> str | None:
    return next((name for name in FORMATS if any(side.uses(name) for side in sides)), None)


def _report_unquantized_trainer(trained: Side, sampler: Sampler | None, report: Report) -> None:
    if sampler and not trained.uses("nvfp4") and sampler.format != "nvfp4" and mentions_nvfp4(sampler.env):
        report.warning(
            "layer-map",
            "The sampler has variables for NVFP4, but the trainer computes nothing in it. Add the trainer's "
            "flags from `emit --for megatron`.",
        )


def _note_missing(
    trainer: Launch | None, sampler: Sampler | None, has_checkpoint: bool, report: Report
) -> None:
    if trainer is None or trainer.env is None:
        report.note("The trainer's variables were not given (--trainer-env).")
    if sampler is None or sampler.launch.env is None:
        report.note("The sampler's variables were not given (--rollout-env).")
    if not has_checkpoint and not (sampler and (sampler.online or sampler.recipe)):
        report.note("The sampler's layers and weights were not checked: they come from --checkpoint.")
