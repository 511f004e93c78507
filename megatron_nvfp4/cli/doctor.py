import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import RECIPE_HELP, JsonOption
from megatron_nvfp4.cli.output import print_json, print_table


def doctor(
    recipe: Annotated[str, typer.Option("--recipe", metavar="RECIPE", help=RECIPE_HELP)] = "nvfp4-rl",
    as_json: JsonOption = False,
) -> None:
    """Check that this machine computes what a recipe says.

    This quantizes test tensors with this package, and with TransformerEngine and FlashInfer if they run
    here, and compares every byte. Run it in the job's environment. The exit code is 1 if a check fails.
    """
    from megatron_nvfp4.recipe import load_recipe

    loaded = load_recipe(recipe)

    from megatron_nvfp4.study.doctor.preflight import run_checks, versions

    # Libraries print while they compile kernels.
    with redirect_stdout(sys.stderr):
        found, checks = versions(), list(run_checks(loaded))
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
