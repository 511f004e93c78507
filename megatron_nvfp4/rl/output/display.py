"""A run's notices, which go through `logging`, and its progress bar. Only rank 0 shows them."""

import logging
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

_SECONDS_BETWEEN_LOG_LINES = 10
_logger = logging.getLogger(__name__)


class Display:
    def __init__(self, shown: bool, notices: bool = True) -> None:
        self._console = Console(
            stderr=True, quiet=not shown, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        self._notices = notices and shown
        self.status = ""

    def say(self, message: str) -> None:
        if self._notices:
            _logger.info(message)

    def warn(self, message: str) -> None:
        if self._notices:
            _logger.warning(message)

    def track(self, steps: range, title: str) -> Iterator[int]:
        """A bar on a terminal; in a log, a line now and then."""
        columns = [*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[status]}")]
        last_line = time.monotonic()
        with Progress(*columns, console=self._console, disable=not self._console.is_terminal) as progress:
            bar = progress.add_task(title, total=steps.stop, completed=steps.start, status="")
            for step in steps:
                yield step
                progress.update(bar, advance=1, status=self.status)
                due = step == steps[-1] or time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES
                if due and not self._console.is_terminal:
                    self._console.print(f"{title} {step + 1}/{steps.stop} {self.status}".rstrip())
                    last_line = time.monotonic()
