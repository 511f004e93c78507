"""What settings files share: their fields' spellings, `extends`, `--set` and relative paths."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.files.document import Document
from megatron_nvfp4.files.yaml import parse_override, read_yaml


def _fold_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _unquote_number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


AnyCase = BeforeValidator(_fold_case)
MaybeQuoted = BeforeValidator(_unquote_number)
FirstVersion = Annotated[Literal[1], MaybeQuoted]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


def command_line_changes(overrides: Sequence[str], **options: Any) -> list[Document]:
    """`overrides` are `key=value`. Options win over them, unless they are None."""
    named = [Document({key: value}, {(): f"--{key}"}) for key, value in options.items() if value is not None]
    return [*map(parse_override, overrides), *named]


def anchor_paths(document: Document, files: Collection[str], files_or_folders: Collection[str]) -> Document:
    """Makes the paths under these dotted keys relative to their file, where something lies there.

    Names and hub ids stay. A run's folder that is named after a recipe must not hide that recipe.
    """
    folder = Path(document.place(())).parent
    keys = {*files, *files_or_folders}

    def anchored(key: str, value: Any) -> Any:
        if isinstance(value, dict) and any(known.startswith(key) for known in keys):
            return {name: anchored(f"{key}.{name}".lstrip("."), item) for name, item in value.items()}
        if key in keys and isinstance(value, list):
            return [anchored(key, item) for item in value]
        if key not in keys or not isinstance(value, str):
            return value
        path = folder / value
        return str(path.resolve()) if path.is_file() or (key in files_or_folders and path.is_dir()) else value

    return Document(anchored("", document.data), document.places)


MAX_CHAIN = 16


def locate_file(
    written: str | os.PathLike[str], folder: Path, shipped: dict[str, Path], unknown: str
) -> Path:
    """A shipped file by its name, or else a path from `folder`. `unknown` words the refusal."""
    if isinstance(written, str) and written.strip().lower() in shipped:
        return shipped[written.strip().lower()]
    path = folder / os.path.expanduser(written)  # noqa: PTH111 (Path's version raises for unknown users)
    # Unlike Path's, these never raise; and a pipe such as <(...) counts as a file.
    if os.path.exists(path) and not os.path.isdir(path):  # noqa: PTH110, PTH112
        return path
    raise InputError(
        f"'{os.fspath(written)}' is {unknown}, and there is no file {path}. {suggest(path.stem, shipped)}"
    )


def read_chain(start: Path | Document, locate: Callable[[str, Path], Path]) -> list[Document]:
    """The file and all that it extends, the base first. `locate(name, folder)` finds a parent."""
    documents = [start if isinstance(start, Document) else read_yaml(start)]
    paths = [Path(documents[0].place(()))]
    while (parent := documents[-1].data.get("extends")) is not None:
        child = documents[-1]
        if not isinstance(parent, str):
            raise child.error(("extends",), f"expected one name or path, but found {parent!r}.")
        try:
            paths.append(locate(parent, paths[-1].parent))
        except InputError as error:
            raise child.error(("extends",), str(error)) from None
        if paths[-1].resolve() in [earlier.resolve() for earlier in paths[:-1]]:
            cycle = " -> ".join(link.name for link in paths)
            raise child.error(("extends",), f"these files form a cycle: {cycle}. Remove one link.")
        if len(paths) > MAX_CHAIN:
            raise child.error(("extends",), f"the chain passes the limit of {MAX_CHAIN} files. Merge some.")
        documents.append(read_yaml(paths[-1]))
    return documents[::-1]
