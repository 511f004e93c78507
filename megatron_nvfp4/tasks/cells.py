"""Finds a row's cells, and reads them however a table has stored them."""

import json
import math
from contextlib import suppress
from decimal import Decimal
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.tasks.rows import WrittenFloat

ABSENT = object()


def cell(row: Any, column: str) -> Any:
    if not isinstance(row, dict):
        return ABSENT
    if column in row:
        return row[column]
    outer, _, inner = column.partition(".")
    return cell(row.get(outer), inner)


def as_text(value: Any) -> Any:
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, bytes):  # some Parquet writers do not mark their texts as such
        with suppress(UnicodeDecodeError):
            return value.decode()
    is_number = type(value) is int or (isinstance(value, float | Decimal) and math.isfinite(value))
    return format(value, "f" * isinstance(value, Decimal)) if is_number else value


def structure(row: dict[str, Any], column: str | None, kind: type, place: str) -> Any:
    """A list of objects or an object, which tables often hold as JSON text."""
    value = cell(row, column) if column else None
    if value is ABSENT or not value:
        return None
    try:
        value = json.loads(value) if isinstance(value, str) else without_nulls(value)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind) or (
        isinstance(value, list) and not all(isinstance(x, dict) for x in value)
    ):
        shape = "a list of objects (or set data.tools_column=null)" if kind is list else "an object"
        raise InputError(f"{place}: '{column}' must be {shape}, or that as JSON text.")
    return value or None


def without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value
