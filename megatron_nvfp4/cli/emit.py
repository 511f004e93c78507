import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import JsonOption, ModelOption, OverwriteOption, RecipeArgument
from megatron_nvfp4.cli.output import print_json, printable
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.writing import write_atomically


def emit(
    recipe: RecipeArgument,
    model: ModelOption,
    target: Annotated[
        str,
        typer.Option(
            "--for",
            metavar="TARGET",
            help="The tool to set up: megatron, miles, nemo-rl, sglang, sglang-online, verl or vllm.",
        ),
    ],
    engine_gpus: Annotated[int, typer.Option(min=1, help="The number of GPUs that one engine uses.")] = 1,
    attn_dp_size: Annotated[
        int,
        typer.Option(
            min=1,
            help="With --for sglang --plugin, the number of groups that those GPUs form for data-parallel "
            "attention.",
        ),
    ] = 1,
    pp: Annotated[
        int | None,
        typer.Option(min=1, help="The trainer's pipeline stages. By default, the output suits any number."),
    ] = None,
    plugin: Annotated[
        bool,
        typer.Option(
            "--plugin",
            help="Make the target load this package, which applies the recipe and needs no Blackwell "
            "GPU. For a framework, this covers its trainer and its engine. verl always has it.",
        ),
    ] = False,
    bitwise: Annotated[
        bool | None,
        typer.Option(
            help="With --plugin, turn on bitwise mode, in which trainer and sampler compute identical "
            "logprobs. By default it is on only for sglang, where the model and the recipe allow it."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for any files that the target needs. By default, they go into the "
            "working folder when you source the output.",
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Print a recipe as the settings of a framework or an engine.

    The output is Bash that sets variables and lists flags. Source it, then pass "${RECIPE_ARGS[@]}" to the
    target.
    """
    from megatron_nvfp4.models import describe_model, plan_model
    from megatron_nvfp4.recipe import load_recipe
    from megatron_nvfp4.targets.emit import FRAMEWORKS
    from megatron_nvfp4.targets.emit import emit as emit_settings
    from megatron_nvfp4.targets.settings import Request, Settings

    loaded = load_recipe(recipe)
    shapes = describe_model(model)
    # Without --out, only sourcing writes a file, and into a folder that is not that of Ray's workers.
    own = Path(os.path.expanduser(recipe))  # noqa: PTH111 (Path's version raises for unknown users)
    names_own = out is None and (as_json or target.strip().lower() in FRAMEWORKS) and own.is_file()
    request = Request(
        plan=plan_model(loaded, shapes),
        shapes=shapes,
        engine_gpus=engine_gpus,
        attention_groups=attn_dp_size,
        pipeline_stages=pp,
        plugin=plugin,
        bitwise=bitwise,
        folder=out.resolve() if out else Path(),
        recipe_file=own.resolve() if names_own else None,
    )
    settings = emit_settings(target, request)
    if out:
        _write_files(out, settings.files, overwrite)
    elif as_json and (named := settings.named_files()):
        unwritten = f"The settings name {' and '.join(named)}. Write that from `files`, or add --out."
        settings += Settings(warnings=[unwritten])
    for warning in settings.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if as_json:
        print_json(asdict(settings))
    else:
        print(settings.to_shell(write_files=out is None), end="")


def _write_files(folder: Path, files: dict[str, str], overwrite: bool) -> None:
    if (folder / "config.json").exists():
        raise InputError(
            f"{folder} holds a model, and these files would change how it loads. Use another --out."
        )
    try:
        for name, text in files.items():
            if (path := folder / name).exists() and not overwrite and path.read_bytes() != text.encode():
                raise InputError(f"{path} exists, with other content. Use another --out, or --overwrite.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            write_atomically(folder / name, text)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Use another --out.") from None
