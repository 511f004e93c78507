import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import (
    RECIPE_HELP,
    ChangeDataOption,
    ChangeModelOption,
    ChangeRecipeOption,
    ChangeRewardOption,
    OptionalModelOption,
    OverridesOption,
    PromptsOption,
    RunConfigArgument,
    asked_for,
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
    change_model: ChangeModelOption = False,
    change_reward: ChangeRewardOption = False,
    change_data: ChangeDataOption = False,
    # For `launch`, whose config already holds what the job's earlier commands set.
    complete_config: Annotated[bool, typer.Option("--complete-config", hidden=True)] = False,
) -> None:
    """Train a model with reinforcement learning (GRPO) under a recipe.

    If you give no model and no prompts, this runs the demo, in which a tiny model learns to sort digits. To
    use several GPUs, start it with `torchrun -m megatron_nvfp4 train`, or use `launch` on a cluster.
    """
    from megatron_nvfp4.errors import InputError
    from megatron_nvfp4.rl.output.run_folder import RunFolder
    from megatron_nvfp4.rl.setup.preflight import prepare_run
    from megatron_nvfp4.rl.setup.saved_settings import requested_settings
    from megatron_nvfp4.trainer.notices import silence_upstream_notices

    if resume and out is None:
        raise InputError("--resume needs the run's folder. Name it with --out.")
    saved = RunFolder(out).settings if resume and out and RunFolder(out).holds_run() else None
    if resume and not (saved or config or recipe or model):
        raise InputError(
            f"{out} holds no run. Check the path, or name a config or a recipe to start one there."
        )
    requested = requested_settings(
        None if complete_config else saved,
        config,
        overrides or (),
        recipe=recipe,
        model=model,
        prompts=prompts,
    )
    if requested.kept and os.environ.get("RANK", "0") == "0":
        logging.getLogger(__name__).info("Keeping what earlier commands set: %s.", ", ".join(requested.kept))
    silence_upstream_notices()
    changes = asked_for(recipe=change_recipe, model=change_model, reward=change_reward, data=change_data)
    run = prepare_run(requested.config, out, resume=resume, changes=changes)

    from megatron_nvfp4.rl import loop

    loop.train(replace(run, command_line=requested.command_line))
