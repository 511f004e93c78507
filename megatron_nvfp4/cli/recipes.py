from typing import Annotated

import typer

from megatron_nvfp4.cli.options import JsonOption
from megatron_nvfp4.cli.output import print_json, print_table


def recipes(
    recipe: Annotated[
        str | None,
        typer.Argument(
            metavar="[RECIPE]", help="A recipe to print, with everything that it inherits filled in."
        ),
    ] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of recipe files.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the shipped recipes, or print one in full."""
    from megatron_nvfp4.files.yaml import parse_yaml
    from megatron_nvfp4.recipe.loading import load_recipe, shipped_recipes
    from megatron_nvfp4.recipe.schema import json_schema

    if schema:
        print_json(json_schema())
    elif recipe is not None:
        text = load_recipe(recipe).to_yaml()
        if as_json:
            print_json(parse_yaml(text, recipe).data)
        else:
            print(text, end="")
    else:
        descriptions = {name: load_recipe(name).description for name in shipped_recipes()}
        if as_json:
            print_json(
                {"recipes": [{"name": name, "description": text} for name, text in descriptions.items()]}
            )
        else:
            print_table(list(descriptions.items()))
