"""Reads the small text files that people write, however their editor saved them."""

import io
import json
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError

MAX_JSON_BYTES = 64 * 2**20


def read_text(path: Path, max_bytes: int, opener: Callable[..., Any] = open) -> str:
    """The file's text, without a byte-order mark and with Unix line ends. `opener` may unpack it."""
    try:
        with opener(path, "rb") as file:
            raw = bytearray()  # in pieces, since `read` would reserve the whole limit first
            while len(raw) <= max_bytes and (piece := file.read(2**16)):
                raw += piece
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {cause}. Check the path.") from None
        raise InputError(f"Cannot unpack {path}: {error}. Download or write it again.") from None
    except ValueError:
        raise InputError(f"{str(path)!r} holds a character that no path can. Correct it.") from None
    if len(raw) > max_bytes:
        raise InputError(
            f"{path} is larger than the limit of {max_bytes // 1024:,} KiB. Check that it is the right file."
        )
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    if not (text := read_text(path, MAX_JSON_BYTES)).strip():
        raise InputError(f"{path} is empty. Download or write it again.")
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}. Correct that line.") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path} has too deep a nesting or too long a number. Check that it is the right file."
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object, {{...}}.")
    return content


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    content = read_json_object(path)
    if content.get("version") != version:
        raise InputError(
            f"{path} has format version {content.get('version')!r}, and this release reads {version}. "
            "Upgrade megatron_nvfp4."
        )
    return content
