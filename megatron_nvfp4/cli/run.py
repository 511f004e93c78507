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
    backend: Annotated[
        str,
        typer.Option(
            help="The kernels to use: te (TransformerEngine, on Blackwell), triton, reference (on a CPU), "
            "or auto to choose among them."
        ),
    ] = "auto",
    hf_layers: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The num_hidden_layers of the Hugging Face config. Only a HybridModel whose pattern can be "
            "counted in two ways needs it.",
        ),
    ] = None,
    allow_split_scales: Annotated[
        bool,
        typer.Option(
            "--allow-split-scales",
            help="Let the te back end give each tensor-parallel shard its own scale, although no sampler "
            "does the same.",
        ),
    ] = False,
    change_recipe: ChangeRecipeOption = False,
    bitwise: Annotated[
        bool,
        typer.Option("--bitwise", help="Compute exactly the same logprobs as a sampler in bitwise mode."),
    ] = False,
) -> None:
    """Run your own Megatron script, unedited, under a recipe.

    Put this command's options before SCRIPT. A script that uses `megatron.training` needs torchrun, even on
    one rank: torchrun --nproc-per-node N -m megatron_nvfp4 run --recipe RECIPE SCRIPT ARGS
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
