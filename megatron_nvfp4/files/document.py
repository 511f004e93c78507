"""Settings that remember where each key was written, so that errors can point there."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from megatron_nvfp4.errors import InputError, suggest

type KeyPath = tuple[str | int, ...]

_MAX_PROBLEMS_SHOWN = 5
_EXPECTED_SHAPES = {
    "model_type": "a mapping of keys to values",
    "dict_type": "a mapping of keys to values",
    "list_type": "a list, with '- ' before each item",
    "tuple_type": "a list, with '- ' before each item",
}


@dataclass(frozen=True)
class Document:
    data: dict[str, Any]
    places: dict[KeyPath, str]
    """For each key, `file:line` or the option that set it. The empty path names the whole source."""

    def place(self, path: KeyPath) -> str:
        while path not in self.places:
            path = path[:-1]
        return self.places[path]

    def describe(self, path: KeyPath, problem: str) -> str:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
        return ": ".join(filter(None, [self.place(path), key, problem]))

    def error(self, path: KeyPath, problem: str) -> InputError:
        return InputError(self.describe(path, problem))

    def without(self, *keys: str) -> "Document":
        return Document({key: value for key, value in self.data.items() if key not in keys}, self.places)

    def merged(self, later: "Document", *, append: Collection[str] = ()) -> "Document":
        """Mappings merge and null removes a key. Lists are replaced, except those named in `append`."""
        data = _merge(self.data, later.data)
        offsets = {
            key: len(self.data[key])
            for key in append
            if isinstance(self.data.get(key), list) and isinstance(later.data.get(key), list)
        }
        for key in offsets:
            data[key] = self.data[key] + later.data[key]
        places = self.places | {path: later.place(path) for path in _key_paths(later.data)}
        for path, place in later.places.items():
            if len(path) > 1 and isinstance(path[0], str) and isinstance(path[1], int):
                path = (path[0], path[1] + offsets.get(path[0], 0), *path[2:])
            places[path] = place
        return Document(data, places)


def _key_paths(data: dict[str, Any], above: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in data.items():
        yield (*above, key)
        if isinstance(value, dict):
            yield from _key_paths(value, (*above, key))


def _merge(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    result = dict(earlier)
    for key, value in later.items():
        below = result.get(key)
        if value is None and key in result:
            del result[key]
        elif isinstance(value, dict):
            result[key] = _merge(below if isinstance(below, dict) else {}, value)
        else:
            # A null that removes nothing stays, so that validation still sees a misspelt key.
            result[key] = value
    return result


def validate[Model: BaseModel](document: Document, model: type[Model]) -> Model:
    """Builds the model, or raises an InputError with the place, key and remedy of each problem."""
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        problems = [
            document.describe(_written_path(document.data, details), _explain(details, model))
            for details in error.errors()
        ]
        raise InputError("\n".join(list(dict.fromkeys(problems))[:_MAX_PROBLEMS_SHOWN])) from None


def _written_path(data: Any, details: ErrorDetails) -> KeyPath:
    """Pydantic's location without the steps that nobody wrote, such as the names of union members."""
    path: list[str | int] = []
    for part in details["loc"]:
        in_list = isinstance(data, list) and isinstance(part, int) and part < len(data)
        if in_list or (isinstance(data, dict) and part in data):
            path.append(part)
            data = data[part]
    return tuple(path)


def _explain(details: ErrorDetails, model: type[BaseModel]) -> str:
    kind, location, value = details["type"], details["loc"], details["input"]
    shown = repr(value) if len(repr(value)) <= 60 else f"{repr(value)[:57]}..."
    if kind == "extra_forbidden":
        keys = [key for found in _types_at(model, location[:-1]) for key in _fields(found)]
        return f"unknown key. {suggest(str(location[-1]), keys)}"
    if kind == "missing":
        return f"the key '{location[-1]}' is missing. Add it."
    if kind == "literal_error":
        literals = [found for found in _types_at(model, location) if get_origin(found) is Literal]
        if choices := [str(choice) for literal in literals for choice in get_args(literal)]:
            return f"{shown} is not allowed. {suggest(str(value), choices)}"
    if kind == "value_error":
        return str(details["ctx"]["error"])
    if kind in _EXPECTED_SHAPES:
        return f"expected {_EXPECTED_SHAPES[kind]}, but found {shown}."
    return f"{details['msg']}, but found {shown}."


def _fields(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    return {}


def _unwrap(annotation: Any) -> Iterator[Any]:
    """The types inside unions, containers and aliases."""
    annotation = getattr(annotation, "__value__", annotation)
    if get_origin(annotation) in (None, Literal):
        yield annotation
    else:
        for argument in get_args(annotation):
            yield from _unwrap(argument)


def _types_at(model: type[BaseModel], location: KeyPath) -> list[Any]:
    types: list[Any] = [model]
    for part in location:
        # List positions and the keys of free mappings name no field, and change nothing.
        fields = [_fields(found)[str(part)] for found in types if part in _fields(found)]
        types = [inner for field in fields for inner in _unwrap(field)] or types
    return types
