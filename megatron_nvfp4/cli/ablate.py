import math
from pathlib import Path
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import (
    JsonOption,
    OptionalModelOption,
    OverridesOption,
    PromptsOption,
    RunConfigArgument,
)
from megatron_nvfp4.cli.output import print_json, print_table


def ablate(
    out: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="The folder for the runs and the report. Name an earlier one to continue it."
        ),
    ],
    config: RunConfigArgument = None,
    recipes: Annotated[
        list[str] | None,
        typer.Option(
            "--recipe",
            metavar="RECIPE",
            help="A recipe to compare with bf16. You can repeat this option. The default is eight recipes "
            "that repeat the published comparison.",
        ),
    ] = None,
    seeds: Annotated[
        int | None,
        typer.Option(min=1, max=1000, help="The number of seeds for each recipe. The default is 5."),
    ] = None,
    model: OptionalModelOption = None,
    prompts: PromptsOption = None,
    overrides: OverridesOption = None,
    spike_factor: Annotated[
        float, typer.Option(help="Count a gradient norm above this many times the recent median as a spike.")
    ] = 3.0,
    as_json: JsonOption = False,
) -> None:
    """Compare recipes with BF16 by training under each of them.

    Every recipe trains from the same weights with several seeds. The report compares reward, gradient
    spikes, and how far the trainer and the sampler disagree.
    """
    from megatron_nvfp4.errors import InputError
    from megatron_nvfp4.rl.setup.config import load_run_config
    from megatron_nvfp4.study.ablate.design import REFERENCE, design_ablation
    from megatron_nvfp4.trainer.notices import silence_upstream_notices

    if not 1 < spike_factor < math.inf:
        raise InputError(f"--spike-factor is {spike_factor}. Give a number above 1.")
    settings = load_run_config(config, overrides or (), recipe=REFERENCE, model=model, prompts=prompts)
    design = design_ablation(settings, recipes or (), seeds, out)
    silence_upstream_notices()

    from megatron_nvfp4.study.ablate.report import table
    from megatron_nvfp4.study.ablate.running import run_ablation
    from megatron_nvfp4.study.ablate.summary import SpikeRule

    report = run_ablation(design, SpikeRule(spike_factor))
    if report and as_json:
        print_json(report)
    elif report:
        print_table(table(report))
        print(f"\nThe method and the curves are in {out / 'report.md'}.")
