"""Finds the prompt and the label in each row. DAPO's and verl's layouts need no settings."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.settings import Section
from megatron_nvfp4.tasks.cells import ABSENT, as_text, cell, structure
from megatron_nvfp4.tasks.messages import parse_if_messages, read_messages, refuse_media
from megatron_nvfp4.tasks.rows import EXAMPLE, read_rows

_LABELS = ("label", "reward_model.ground_truth")
_OPTIONS = "chat_template_kwargs"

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
    is_text: bool = False
    """Whether it was written as a text, and not as messages."""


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
            refuse_media(row, place)
            prompt = parse_if_messages(as_text(prompt) if isinstance(prompt, bytes) else prompt, place)
            messages = read_messages(prompt, place)
            tools = structure(row, settings.tools_column, list, place)
            options = structure(row, _OPTIONS, dict, place) or {}
            known[key] = Prompt(messages, label, place, row, tools, options, isinstance(prompt, str))
        prompts.append(known[key])
    if not prompts:
        raise InputError(f"{source} is empty: it holds no prompts. {EXAMPLE}")
    return prompts


def _required(row: dict[str, Any], columns: Sequence[str], role: str, place: str) -> Any:
    found = [value for column in columns if (value := cell(row, column)) is not ABSENT]
    if not found and len(alike := [key for key in row if key.lower() == columns[0].lower()]) == 1:
        found = [row[alike[0]]]
    if not found:
        raise InputError(
            f"{place}: the key '{columns[0]}' is missing; the row has {list(row)[:12]}. Name the right one "
            f"in {role}_column, under data or evaluation."
        )
    return next((value for value in found if value is not None), None)


def _label(row: dict[str, Any], settings: Data, place: str) -> str:
    columns = [settings.label_column] if settings.label_column else _LABELS
    label = as_text(_required(row, columns, "label", place))
    if not isinstance(label, str) or not label.strip():
        raise InputError(f"{place}: '{columns[0]}' must be text or a number, and not empty. {EXAMPLE}")
    return label
