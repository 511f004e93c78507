from typing import Annotated

import typer

from megatron_nvfp4.cli.options import RECIPE_HELP, JsonOption, OverridesOption, PromptsOption
from megatron_nvfp4.cli.output import print_json, print_table


def evaluate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="The weights: a Hugging Face id or folder, a run's folder, or an export."
        ),
    ],
    prompts: PromptsOption = None,
    recipes: Annotated[
        list[str] | None,
        typer.Option(
            "--recipe",
            metavar="RECIPE",
            help=f"{RECIPE_HELP} You can repeat this option. The default is an export's own recipe, or else "
            "bf16 and a run's recipe or nvfp4-rl.",
        ),
    ] = None,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a model on your prompts under each recipe.

    It samples responses and scores them as `train` does, with the same settings, and gives each recipe's
    mean reward with its standard error.
    """
    from megatron_nvfp4.trainer.notices import silence_upstream_notices

    silence_upstream_notices()

    from megatron_nvfp4.study.evaluate.request import check_request
    from megatron_nvfp4.study.evaluate.running import outcomes_by_recipe
    from megatron_nvfp4.study.evaluate.summary import summarize, table

    request = check_request(model, prompts, recipes or (), overrides or ())
    if outcomes := outcomes_by_recipe(request):
        report = summarize(outcomes, request.config.evaluation.samples_per_prompt)
        if as_json:
            print_json(report)
        else:
            print_table(table(report))
