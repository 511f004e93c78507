"""Reads the text to probe on: plain, or JSONL."""

import json
import re
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import read_text

MAX_BYTES = 256 * 2**20
_KEYS = ("text", "prompt", "messages")
_SHAPE = "Each line is an object with 'text', 'prompt' or 'messages': a string, or a list of chat messages."


def read_sample(path: Path) -> str:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 256 MiB. Give its first lines; few are needed.")
    text = read_text(path, MAX_BYTES)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        lines = enumerate(text.split("\n"), start=1)
        text = "\n\n".join(_document(line, f"{path}:{number}") for number, line in lines if line.strip())
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{path} holds binary data. Give plain text or JSONL, saved as UTF-8.")
    if not text.strip():
        raise InputError(f"{path} is empty. Give a few thousand words like those the model will meet.")
    return text.strip()


def _document(line: str, place: str) -> str:
    try:
        record: Any = json.loads(line)
    except (ValueError, RecursionError):
        raise InputError(f"{place}: this line is not valid JSON. {_SHAPE}") from None
    content = (
        next((record[key] for key in _KEYS if key in record), None) if isinstance(record, dict) else None
    )
    messages: list[Any] = content if isinstance(content, list) else [{"content": content}]
    if not all(isinstance(message, dict) and isinstance(message.get("content"), str) for message in messages):
        raise InputError(f"{place}: this line holds no text. {_SHAPE}")
    return "\n\n".join(message["content"] for message in messages)
