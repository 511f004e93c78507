"""A file with a line of JSON for each record of a step, which a kill or a full disk may have torn."""

import json
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_nvfp4.files.writing import write_atomically

_logger = logging.getLogger(__name__)


def append_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with path.open("a") as file:
        for record in records:
            finite = {
                key: None if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in record.items()
            }
            file.write(json.dumps(finite) + "\n")


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [record for _, record in _parsed(path) if record is not None]


def set_aside_after(path: Path, steps_done: int) -> None:
    """Moves torn lines, and those of the steps that will be taken again, to NAME.superseded.jsonl."""
    kept: list[bytes] = []
    superseded: list[bytes] = []
    for line, record in _parsed(path) if path.exists() else ():
        (kept if record is not None and record["step"] <= steps_done else superseded).append(line + b"\n")
    if superseded:
        with path.with_suffix(".superseded.jsonl").open("ab") as file:
            file.writelines(superseded)
    write_atomically(path, b"".join(kept))


def _parsed(path: Path) -> Iterable[tuple[bytes, dict[str, Any] | None]]:
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.strip(b"\0"))  # a crash can leave zeros before the next line
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield line.strip(b"\0"), record
        else:
            _logger.warning("%s:%d is torn or is no step's record, so it is left out.", path, number)
            yield line, None
