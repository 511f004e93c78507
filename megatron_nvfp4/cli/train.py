from pathlib import Path
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import (
    RECIPE_HELP,
    ChangeRecipeOption,
    OptionalModelOption,
    OverridesOption,
    PromptsOption,
    RunConfigArgument,
)


def train(
    config: RunConfigArgument = None,
    recipe: Annotated[str | None, typer.Option("--recipe", metavar="RECIPE", help=RECIPE_HELP)] = None,
    model: OptionalModelOption = None,
    prompts: PromptsOption = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for the run's metrics and checkpoints. The default is a new one in runs/.",
        ),
    ] = None,
    overrides: OverridesOption = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Continue the run in --out from its last checkpoint, or start it if there is none.",
        ),
    ] = False,
    change_recipe: ChangeRecipeOption = False,
) -> None:
    """Train a model with reinforcement learning (GRPO) under a recipe.

    If you give no model and no prompts, this runs the demo, in which a tiny model learns to sort digits. To
    use several GPUs, start it with `torchrun -m megatron_nvfp4 train`, or use `launch` on a cluster.
    """
    from megatron_nvfp4.errors import InputError
    from megatron_nvfp4.rl.output.run_folder import RunFolder
    from megatron_nvfp4.rl.setup.config import load_run_config
    from megatron_nvfp4.rl.setup.preflight import prepare_run
    from megatron_nvfp4.trainer.notices import silence_upstream_notices

    if resume and out is None:
        raise InputError("--resume needs the run's folder. Name it with --out.")
    if resume and out is not None and config is None and RunFolder(out).holds_run():
        config = str(RunFolder(out).settings)
    if resume and not (config or recipe or model):
        raise InputError(
            f"{out} holds no run. Check the path, or name a config or a recipe to start one there."
        )
    settings = load_run_config(config, overrides or (), recipe=recipe, model=model, prompts=prompts)
    silence_upstream_notices()
    run = prepare_run(settings, out, resume=resume, change_recipe=change_recipe)

    from megatron_nvfp4.rl import loop

    loop.train(run)
