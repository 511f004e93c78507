"""Printing for people and for programs."""

import json
import logging
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Text from a user's file must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING and not getattr(record, "announcement", False)
        prefix = "warning: " if is_warning else ""
        # Looked up each time, since a progress bar replaces the stream while it is shown.
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def notices_on_stderr() -> Iterator[None]:
    """Prints what the package logs, once, whatever handlers a library has given the root logger."""
    logger = logging.getLogger("megatron_nvfp4")
    earlier = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [*logger.handlers, _Notices()], False
    logger.setLevel(logger.level or logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate, level = earlier
        logger.setLevel(level)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns. The last one wraps at the terminal's edge; the others are never cut."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)][:-1]
    room = max(shutil.get_terminal_size((200, 24)).columns - sum(widths), 30)
    for *first, last in cells:
        lines = textwrap.wrap(last, room, break_long_words=False, break_on_hyphens=False)
        start = "".join(cell.ljust(width) for cell, width in zip(first, widths, strict=True))
        print((start + f"\n{' ' * len(start)}".join(lines)).rstrip())
