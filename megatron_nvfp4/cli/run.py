from pathlib import Path
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import RECIPE_HELP, ChangeRecipeOption

# Everything after SCRIPT is the script's, even what looks like one of our options.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def run(
    recipe: Annotated[str, typer.Option("--recipe", metavar="RECIPE", help=RECIPE_HELP)],
    script: Annotated[
        Path, typer.Argument(metavar="SCRIPT", help="A Python script that builds a Megatron-Core model.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own arguments.")
    ] = None,
    backend: Annotated[str, typer.Option(help="auto, te, triton or reference.")] = "auto",
    hf_layers: Annotated[
        int | None,
        typer.Option(min=1, help="Hugging Face's layer count, where a HybridModel leaves it open."),
    ] = None,
    allow_split_scales: Annotated[
        bool,
        typer.Option("--allow-split-scales", help="Accept that TE scales each tensor-parallel shard alone."),
    ] = False,
    change_recipe: ChangeRecipeOption = False,
    bitwise: Annotated[
        bool, typer.Option("--bitwise", help="Compute the same bits as a sampler in bitwise mode.")
    ] = False,
) -> None:
    """Run your own Megatron script, unedited, under a recipe.

    Start it as you would the script, which for `megatron.training` means torchrun, even on one rank:
    torchrun ... -m megatron_nvfp4 run --recipe RECIPE SCRIPT ARGS.
    """
    import sys

    from megatron_nvfp4.errors import InputError
    from megatron_nvfp4.recipe import load_recipe

    loaded = load_recipe(recipe)
    if not script.is_file():
        raise InputError(f"There is no script {script}. Check the path.")
    # As `python SCRIPT` does. Before Megatron loads, so that a checkout beside the script is used.
    sys.path.insert(0, str(script.resolve().parent))

    from megatron_nvfp4.hosts.script import run_script
    from megatron_nvfp4.hosts.selection import Options, Selection

    options = Options(backend, allow_split_scales, hf_layers, change_recipe, bitwise)
    run_script(script, arguments or (), Selection(loaded, options))
