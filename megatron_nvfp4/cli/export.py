import os
from pathlib import Path
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import RECIPE_HELP, with_demo_model


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="The weights: a Hugging Face id or folder, a run's folder, or a Megatron checkpoint.",
            callback=with_demo_model,
        ),
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The new folder to write.")],
    recipe: Annotated[
        str | None,
        typer.Option(
            "--recipe", metavar="RECIPE", help=f"{RECIPE_HELP} The default is the one it was trained with."
        ),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(
            "--config",
            metavar="MODEL",
            help="For a checkpoint of your own script: the model's Hugging Face id, folder or config.json.",
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to quantize: auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Write a quantized checkpoint that SGLang and vLLM load.

    The checkpoint has the layout of NVIDIA's ModelOpt, and records its recipe. No calibration data is needed.
    """
    from megatron_nvfp4.recipe import load_recipe
    from megatron_nvfp4.trainer.notices import silence_upstream_notices

    loaded = None if recipe is None else load_recipe(recipe)
    silence_upstream_notices()
    # Between many small operations, spinning threads starve the working one on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    from megatron_nvfp4.checkpoints.export import export_checkpoint
    from megatron_nvfp4.rl.output.display import Display

    display = Display(shown=True)
    plan = export_checkpoint(
        model,
        out.expanduser(),
        loaded,
        config=config,
        device=device,
        track=lambda work: display.track(work, "Export"),
    )
    size = sum(path.stat().st_size for path in out.expanduser().glob("*.safetensors"))
    display.say(f"Wrote {out} under recipe {plan.recipe.name}: {size / 2**20:,.1f} MiB of weights.")
