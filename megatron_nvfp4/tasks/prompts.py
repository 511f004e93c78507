"""Reads JSONL shaped like DAPO-math-17k: `prompt` as text or chat messages, and `label`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.files.text import read_text

MAX_BYTES = 2**30
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAPE = 'Each line is one object, such as {"prompt": "What is 2 + 3?", "label": "5"}.'


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, str]]
    label: str
    place: str


def read_prompts(path: Path) -> list[Prompt]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 GiB. Use a part of it.")
    # Not splitlines(): JSON strings may hold the other characters that it breaks at.
    lines = enumerate(read_text(path, MAX_BYTES).split("\n"), start=1)
    prompts = [_parse(line, f"{path}:{number}") for number, line in lines if line.strip()]
    if not prompts:
        raise InputError(f"{path} is empty: it holds no prompts. {_SHAPE}")
    return prompts


def _parse(line: str, place: str) -> Prompt:
    try:
        # Numbers stay as they were written, so that 5 and "5" are the same label.
        record = json.loads(line, parse_int=_Number, parse_float=_Number)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{place}: this line is not valid JSON ({getattr(error, 'msg', 'too deep')}). {_SHAPE}"
        ) from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: this line is not a JSON object. {_SHAPE}")
    for key in ("prompt", "label"):
        if key not in record:
            raise InputError(
                f"{place}: the key '{key}' is missing; the line has {list(record)[:8]}. {_SHAPE}"
            )
    label = record["label"]
    if not isinstance(label, str) or not label.strip():
        raise InputError(f"{place}: 'label' must be text or a number, and not empty. {_SHAPE}")
    return Prompt(_messages(record["prompt"], place), str(label), place)


class _Number(str):
    pass


def _messages(prompt: Any, place: str) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": prompt}] if type(prompt) is str else prompt
    well_formed = isinstance(messages, list) and all(
        isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    )
    if not well_formed:
        raise InputError(
            f"{place}: 'prompt' must be text, or a list of messages with 'role' and 'content' as text."
        )
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"{place}: 'prompt' is empty. Fill it in, or delete the line.")
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{place}: 'prompt' holds half of a surrogate pair. Mend or delete the line."
        ) from None
    return [
        {"role": _role(message["role"], place), "content": str(message["content"])} for message in messages
    ]


def _role(written: str, place: str) -> str:
    # Chat templates compare roles exactly, and many drop a message whose role they do not know.
    role = written.strip().lower()
    if role not in _ROLES:
        raise InputError(f"{place}: the role {written[:40]!r} is unknown. {suggest(role, _ROLES)}")
    return role
