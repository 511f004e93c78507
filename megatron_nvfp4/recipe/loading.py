"""From a name, a path or a mapping to a Recipe."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.files.bundled import bundled_folder
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.settings import locate_file, read_chain
from megatron_nvfp4.files.yaml import parse_yaml
from megatron_nvfp4.recipe.definition import Recipe, Rule
from megatron_nvfp4.recipe.plan import RecipeWarning
from megatron_nvfp4.recipe.precision import BF16
from megatron_nvfp4.recipe.schema import RECIPE_VERSION, RecipeFile

_MAPPING = "<mapping>"


def load_recipe(recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe) -> Recipe:
    """A shipped recipe by name, a YAML file by path, or a mapping with the keys of such a file.

    Raises InputError with file, line and remedy.
    """
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        source, built = _MAPPING, _build(read_chain(_document_of(recipe), _locate), "custom")
    elif isinstance(recipe, str | os.PathLike):
        path = _locate(recipe, Path())
        source, built = str(path), _build(read_chain(path, _locate), path.stem)
    else:
        raise InputError(f"A recipe is a name, a path, a mapping or a Recipe, not a {type(recipe).__name__}.")
    used = {rule.precision.name for rule in built.rules}
    for name in (precision.name for precision in built.precisions if precision.name not in used):
        message = f"no rule uses the precision '{name}'. Add one, or give it the name of one in use."
        warnings.warn(f"{source}: {message}", RecipeWarning, stacklevel=2)
    return built


def recipe_files(recipe: str) -> list[Path]:
    """The file, and those that it extends."""
    return [Path(link.place(())) for link in read_chain(_locate(recipe, Path()), _locate)]


def recipe_from_yaml(text: str, source: str) -> Recipe:
    """Reads back what `Recipe.to_yaml` wrote, where that was stored inside another file."""
    document = parse_yaml(text, source)
    if "extends" in document.data:
        raise document.error(("extends",), "a stored recipe must be self-contained.")
    return _build([document], source)


def shipped_recipes() -> dict[str, Path]:
    return {
        path.stem: path for path in sorted(bundled_folder("recipes").glob("*.yaml"), key=lambda p: p.stem)
    }


def _locate(recipe: str | os.PathLike[str], folder: Path) -> Path:
    return locate_file(recipe, folder, shipped_recipes(), "an unknown recipe: none ships under that name")


def _document_of(mapping: Mapping[str, Any]) -> Document:
    """A copy that holds only what a file could. A rule's place is its number."""
    try:
        data = json.loads(json.dumps(mapping, default=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{_MAPPING}: {error}. Use only what a YAML file can hold.") from None
    count = len(data["rules"]) if isinstance(data.get("rules"), list) else 0
    return Document(
        data, {(): _MAPPING} | {("rules", at): f"{_MAPPING}:rule {at + 1}" for at in range(count)}
    )


def _plain(value: object) -> object:
    """OmegaConf's containers, for one, are neither dicts nor lists."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _build(chain: list[Document], default_name: str) -> Recipe:
    document = Document({}, {})
    for link in chain:
        if str(link.data.get("version", RECIPE_VERSION)).strip() not in (f"{RECIPE_VERSION}", "1.0"):
            raise link.error(
                ("version",),
                f"this release reads recipe version {RECIPE_VERSION}, not {link.data['version']!r}. "
                "Correct the number, or upgrade megatron_nvfp4.",
            )
        document = document.without("name", "description").merged(_lower_names(link), append=["rules"])
    content = validate(document, RecipeFile)

    if BF16.name in content.precisions:
        raise document.error(("precisions", BF16.name), "bf16 is built in. Choose another name.")
    defined = {name: section.build(name) for name, section in content.precisions.items()}
    known = {**defined, BF16.name: BF16}
    rules = []
    for index, rule in enumerate(content.rules):
        if rule.precision not in known:
            problem = f"no precision is named '{rule.precision}'. {suggest(rule.precision, known)}"
            raise document.error(("rules", index, "precision"), problem)
        rules.append(
            Rule(
                precision=known[rule.precision],
                modules=rule.modules,
                layers=rule.layers,
                python_rule=rule.rule,
                options=rule.options,
                optional=rule.optional,
                place=document.place(("rules", index)),
            )
        )
    return Recipe(
        name=content.name or default_name,
        description=content.description.strip(),
        precisions=tuple(defined.values()),
        rules=tuple(rules),
    )


def _lower_names(document: Document) -> Document:
    """Rules name precisions in any case, so `NVFP4:` must merge into an inherited `nvfp4:`."""
    precisions = document.data.get("precisions")
    if not isinstance(precisions, dict):
        return document
    lowered = {}
    for name, section in precisions.items():
        if name.lower() in lowered:
            raise document.error(("precisions", name), "this name is repeated in another case. Keep one.")
        lowered[name.lower()] = section
    places = dict(document.places)
    for path, place in document.places.items():
        if len(path) > 1 and path[0] == "precisions":
            places["precisions", str(path[1]).lower(), *path[2:]] = place
    return Document({**document.data, "precisions": lowered}, places)
