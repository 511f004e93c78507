"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from megatron_nvfp4.files.bundled import bundled_folder

RECIPE_HELP = "The name of a shipped recipe, such as nvfp4-rl, or the path of a recipe file."


def with_demo_model(model: str | None) -> str | None:
    if model == "tiny" and not Path(model).exists():
        return str(bundled_folder("configs") / "models" / "tiny.json")
    return model


def asked_for(**flags: bool) -> list[str]:
    return [name for name, is_set in flags.items() if is_set]


_MODEL = typer.Option(
    "--model",
    metavar="MODEL",
    help="The model: a Hugging Face id, a folder, a config.json, or `tiny` for the demo's model.",
    callback=with_demo_model,
)

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help=RECIPE_HELP)]
ModelOption = Annotated[str, _MODEL]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
ChangeRecipeOption = Annotated[
    bool, typer.Option("--change-recipe", help="Allow resuming a checkpoint that has another recipe.")
]
ChangeModelOption = Annotated[
    bool,
    typer.Option(
        "--change-model",
        help="Allow resuming with another model's config and tokenizer. The weights stay the run's.",
    ),
]
ChangeRewardOption = Annotated[
    bool, typer.Option("--change-reward", help="Allow resuming with another reward.")
]
ChangeDataOption = Annotated[
    bool, typer.Option("--change-data", help="Allow resuming with other prompts, labels or template options.")
]
RunConfigArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[CONFIG]",
        help="The run's settings: the path of a YAML file, or a shipped name such as tiny.",
    ),
]
OptionalModelOption = Annotated[str | None, _MODEL]
PromptsOption = Annotated[
    str | None,
    typer.Option(
        "--prompts",
        metavar="DATA",
        help="The prompts and their labels: a JSONL or Parquet file, a data set's folder, or "
        "hf://datasets/OWNER/NAME.",
    ),
]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change one setting, such as rollout.temperature=0.8. You can repeat this option.",
    ),
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")]
