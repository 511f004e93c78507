import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import RECIPE_HELP, JsonOption
from megatron_nvfp4.cli.output import print_json, print_table
from megatron_nvfp4.errors import InputError, suggest

_BACKENDS, _ENGINES = ("auto", "te", "triton", "reference"), ("sglang", "vllm")


def doctor(
    recipe: Annotated[str, typer.Option("--recipe", metavar="RECIPE", help=RECIPE_HELP)] = "nvfp4-rl",
    backend: Annotated[
        str,
        typer.Option(help="Fail unless the trainer can use it: te (TransformerEngine), triton or reference."),
    ] = "auto",
    engine: Annotated[
        str | None,
        typer.Option("--engine", "--for", help="Fail unless it can serve the recipe: sglang or vllm."),
    ] = None,
    plugin: Annotated[
        bool, typer.Option("--plugin", help="The engine will use the serving plugin, not its own kernels.")
    ] = False,
    engine_python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The engine's interpreter, if it has an environment of its own."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that this machine computes what a recipe says.

    This quantizes test tensors with this package, and with TransformerEngine and FlashInfer if they run
    here, and compares every byte. Run it in the job's environment. The exit code is 1 if a check fails.
    A missing library is a failure only if --backend or --engine needs it.
    """
    from megatron_nvfp4.recipe import load_recipe

    loaded = load_recipe(recipe)
    for flag, value, known in (("--backend", backend, _BACKENDS), ("--engine", engine, _ENGINES)):
        if value is not None and value not in known:
            raise InputError(f"{flag} cannot be '{value}'. {suggest(value, known)}")
    if (plugin or engine_python) and not engine:
        raise InputError("--plugin and --engine-python describe an engine. Name it with --engine.")

    from megatron_nvfp4.study.doctor.engine import Engine
    from megatron_nvfp4.study.doctor.preflight import run_checks, versions

    server = Engine(engine, engine_python or sys.executable, plugin) if engine else None
    # Libraries print while they compile kernels.
    with redirect_stdout(sys.stderr):
        found, checks = versions(), list(run_checks(loaded, backend, server))
    if as_json:
        print_json({"recipe": loaded.name, "versions": found, "checks": [asdict(check) for check in checks]})
    else:
        print_table([(name, version or "none") for name, version in found.items()])
        print()
        print_table([(check.status, check.name, check.detail) for check in checks])
        counts = Counter(check.status for check in checks)
        print(f"\n{', '.join(f'{count} {status}' for status, count in counts.items())}.")
    if any(check.status == "failed" for check in checks):
        raise typer.Exit(1)
