"""Reads a row's prompt as chat messages, and refuses those that a text model cannot be asked."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.tasks.cells import as_text, structure

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MEDIA_COLUMN = re.compile(
    r"(decoded_|question_|input_)?(image|img|picture|photo|video|audio)s?(_?(url|path|file|bytes|data|\d+)s?)?"
    r"|multi_?modal_(data|inputs)",
    re.IGNORECASE,
)
_MEDIA_PLACEHOLDER = re.compile(r"\A\s*<(image|video|audio)[ _]?\d*>|<(image|video|audio)[ _]?\d*>\s*\Z")
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{(?=.*["']role["']\s*:)(?=.*["']content["']\s*:).*\}\s*\]\s*""", re.DOTALL
)


def parse_if_messages(prompt: Any, place: str) -> Any:
    """Tables often hold messages as text: in JSON, or as Python prints them."""
    if not (isinstance(prompt, str) and _MESSAGES_AS_TEXT.fullmatch(prompt)):
        return prompt
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(prompt.strip())
    raise InputError(f"{place}: 'prompt' looks like a list of messages, but is not valid JSON. Mend it.")


def read_messages(prompt: Any, place: str) -> list[dict[str, Any]]:
    written = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if isinstance(written, list):
        written = [_with_text_content(message, place) for message in written]
    if not isinstance(written, list) or not all(map(_is_message, written)):
        raise InputError(
            f"{place}: 'prompt' must be text, or a list of messages with 'role' and 'content' as text."
        )
    messages = [_message(message, place) for message in written]
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"{place}: 'prompt' is empty. Fill it in, or delete the row.")
    if [one["role"] for one in messages if one["role"] not in ("system", "developer")][-1:] == ["assistant"]:
        raise InputError(
            f"{place}: the last message is the assistant's, so the model would be shown an answer. Remove "
            "that message."
        )
    for placeholder in filter(None, (_MEDIA_PLACEHOLDER.search(one["content"]) for one in messages)):
        raise _media_error(placeholder[0].strip(), place)
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{place}: 'prompt' holds half of a surrogate pair. Mend or delete the row."
        ) from None
    return messages


def refuse_media(holder: dict[str, Any], place: str) -> None:
    for key, value in holder.items():
        first = value[0] if isinstance(value, list) and value else value
        is_stored_file = isinstance(first, dict) and first.keys() == {"bytes", "path"}
        if (is_stored_file or _MEDIA_COLUMN.fullmatch(key)) and _holds_something(value):
            raise _media_error(f"'{key}'", place)


def _holds_something(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_something, value.values() if isinstance(value, dict) else value))
    return bool(value) and value != "[]"


def _media_error(where: str, place: str) -> InputError:
    return InputError(
        f"{place}: {where} stands for an image, a video or audio, and the model is shown only text. Delete "
        "such rows. If the prompt does not need it, remove or rename it."
    )


def _with_text_content(message: Any, place: str) -> Any:
    """Content may be a list of typed parts, as in OpenAI's API."""
    if not isinstance(message, dict):
        return message
    refuse_media(message, place)
    if not isinstance(parts := message.get("content"), list):
        return message
    for part in parts:
        if isinstance(part, dict) and (kind := part.get("type") or "text") not in ("text", "input_text"):
            raise _media_error(f"a part of type {kind!r:.40}", place)
        if isinstance(part, dict):
            refuse_media(part, place)
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return message | {"content": "".join(texts)} if all(isinstance(text, str) for text in texts) else message


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = as_text(message.get("content"))
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _message(written: dict[str, Any], place: str) -> dict[str, Any]:
    # Chat templates compare roles exactly, and many drop a message whose role they do not know.
    role = written["role"].strip().lower()
    if role not in _ROLES:
        raise InputError(f"{place}: the role {written['role'][:40]!r} is unknown. {suggest(role, _ROLES)}")
    message = {key: value for key, value in written.items() if value is not None and key != "tool_calls"}
    if calls := structure(written, "tool_calls", list, place):
        message["tool_calls"] = calls
    return message | {"role": role, "content": as_text(message.get("content", ""))}
