"""Finds the prompt and the label in each row. DAPO's and verl's layouts need no settings."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.files.settings import Section
from megatron_nvfp4.tasks.rows import EXAMPLE, WrittenFloat, read_rows

_ROLES = ("system", "developer", "user", "assistant", "tool")
_LABELS = ("label", "reward_model.ground_truth")
_OPTIONS = "chat_template_kwargs"
_ABSENT = object()

Name = Annotated[str, Field(min_length=1)]


class Data(Section):
    """How to read `prompts`. A dot in a column's name leads into an object."""

    prompt_column: Name = "prompt"
    label_column: Name | None = None
    tools_column: Name | None = "tools"
    subset: Name | None = None
    split: Name | None = None
    skip_long_prompts: bool = False


@dataclass(frozen=True, eq=False)
class Prompt:
    messages: list[dict[str, Any]]
    label: str
    place: str
    row: dict[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)


def read_prompts(
    source: str | os.PathLike[str],
    settings: Data | None = None,
    splits: Sequence[str] = ("train", "training"),
) -> list[Prompt]:
    """Equal rows share one object: DAPO-Math-17k repeats each of its own a hundred times."""
    settings, prompts = settings or Data(), []
    known: dict[bytes, Prompt] = {}
    for place, row in read_rows(
        os.fspath(source), settings.subset, [settings.split] if settings.split else splits
    ):
        prompt, label = (
            _required(row, [settings.prompt_column], "prompt", place),
            _label(row, settings, place),
        )
        if (key := hashlib.sha256(repr((row, label)).encode()).digest()) not in known:
            messages = _messages(prompt, place)
            tools = _structure(row, settings.tools_column, list, place)
            options = _structure(row, _OPTIONS, dict, place) or {}
            known[key] = Prompt(messages, label, place, row, tools, options)
        prompts.append(known[key])
    if not prompts:
        raise InputError(f"{source} is empty: it holds no prompts. {EXAMPLE}")
    return prompts


def _cell(row: Any, column: str) -> Any:
    if not isinstance(row, dict):
        return _ABSENT
    if column in row:
        return row[column]
    outer, _, inner = column.partition(".")
    return _cell(row.get(outer), inner)


def _required(row: dict[str, Any], columns: Sequence[str], role: str, place: str) -> Any:
    found = [value for column in columns if (value := _cell(row, column)) is not _ABSENT]
    if not found:
        raise InputError(
            f"{place}: the key '{columns[0]}' is missing; the row has {list(row)[:12]}. Name the right one "
            f"in {role}_column, under data or evaluation."
        )
    return next((value for value in found if value is not None), None)


def _label(row: dict[str, Any], settings: Data, place: str) -> str:
    columns = [settings.label_column] if settings.label_column else _LABELS
    label = _as_text(_required(row, columns, "label", place))
    if not isinstance(label, str) or not label.strip():
        raise InputError(f"{place}: '{columns[0]}' must be text or a number, and not empty. {EXAMPLE}")
    return label


def _as_text(value: Any) -> Any:
    if isinstance(value, WrittenFloat):
        return value.text
    is_number = type(value) is int or (isinstance(value, float | Decimal) and math.isfinite(value))
    return str(value) if is_number else value


def _structure(row: dict[str, Any], column: str | None, kind: type, place: str) -> Any:
    """A list of objects or an object, which tables often hold as JSON text."""
    value = _cell(row, column) if column else None
    if value is _ABSENT or not value:
        return None
    try:
        value = json.loads(value) if isinstance(value, str) else _without_nulls(value)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind) or (
        isinstance(value, list) and not all(isinstance(x, dict) for x in value)
    ):
        shape = "a list of objects (or set data.tools_column=null)" if kind is list else "an object"
        raise InputError(f"{place}: '{column}' must be {shape}, or that as JSON text.")
    return value or None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _messages(prompt: Any, place: str) -> list[dict[str, Any]]:
    written = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(written, list) or not all(map(_is_message, written)):
        raise InputError(
            f"{place}: 'prompt' must be text, or a list of messages with 'role' and 'content' as text."
        )
    messages = [_message(message, place) for message in written]
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"{place}: 'prompt' is empty. Fill it in, or delete the row.")
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{place}: 'prompt' holds half of a surrogate pair. Mend or delete the row."
        ) from None
    return messages


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = _as_text(message.get("content"))
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _message(written: dict[str, Any], place: str) -> dict[str, Any]:
    # Chat templates compare roles exactly, and many drop a message whose role they do not know.
    role = written["role"].strip().lower()
    if role not in _ROLES:
        raise InputError(f"{place}: the role {written['role'][:40]!r} is unknown. {suggest(role, _ROLES)}")
    message = {key: value for key, value in written.items() if value is not None and key != "tool_calls"}
    if calls := _structure(written, "tool_calls", list, place):
        message["tool_calls"] = calls
    return message | {"role": role, "content": _as_text(message.get("content", ""))}
