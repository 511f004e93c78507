from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import JsonOption, ModelOption
from megatron_nvfp4.cli.output import print_json, print_table

_LAUNCH_HELP = "settings: a launch script, KEY=value lines, or the output of `env` or `emit`."


def audit(
    model: ModelOption,
    trainer_env: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"The trainer's {_LAUNCH_HELP}")
    ] = None,
    rollout_env: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"The sampler's {_LAUNCH_HELP}")
    ] = None,
    trainer_args: Annotated[
        str | None, typer.Option(metavar="FLAGS", help="The trainer's flags, as one string.")
    ] = None,
    rollout_args: Annotated[
        str | None, typer.Option(metavar="FLAGS", help="The sampler's flags, as one string.")
    ] = None,
    te_config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The file that Megatron gets as --te-precision-config-file."),
    ] = None,
    checkpoint: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="The sampler's checkpoint: its folder, or one of its JSON files."),
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option("--recipe", metavar="RECIPE", help="Also check that every input matches this recipe."),
    ] = None,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Scan all scales of a large checkpoint for NaN, not only some.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Find settings in which a trainer and its sampler disagree.

    The sampler is the engine that generates responses, such as SGLang or vLLM. Give whichever inputs you
    have; scripts are read and never executed. The exit code is 1 if the audit finds an error.
    """
    from megatron_nvfp4.audit import audit as run_audit
    from megatron_nvfp4.audit.launch_files.launch_file import read_launch
    from megatron_nvfp4.models import describe_model
    from megatron_nvfp4.recipe import load_recipe

    report = run_audit(
        recipe=None if recipe is None else load_recipe(recipe),
        trainer=read_launch(trainer_env, trainer_args, "trainer"),
        rollout=read_launch(rollout_env, rollout_args, "sampler"),
        shapes=describe_model(model),
        precision_file=te_config,
        checkpoint_paths=checkpoint or [],
        thorough=thorough,
    )
    if as_json:
        print_json(asdict(report))
    else:
        rows = [(f"{finding.severity}:", finding.message) for finding in report.findings]
        print_table([*rows, *(("note:", note) for note in report.notes)])
        errors = sum(finding.severity == "error" for finding in report.findings)
        print(f"Errors: {errors}. Warnings: {len(report.findings) - errors}.")
    if report.failed:
        raise typer.Exit(1)
