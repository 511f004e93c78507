"""The two kinds of failure that the command line tells apart."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user supplied is wrong. The message names the cause and the remedy; exit 2."""


class Refusal(InputError):
    """With its two sentences apart, for a caller that has a remedy of its own. Neither has a full stop."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}."


class Damaged(InputError):
    """A checkpoint does not hold what was saved."""


class RunError(RuntimeError):
    """The input was fine but the work failed; exit 1."""


class Diverged(RunError):
    """A run's numbers are no longer finite."""


class Stopped(RunError):
    """A run stopped early because a signal asked it to."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The remedy for a misspelt name: the nearest valid one, then all of them."""
    choices = list(valid)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Choose from: {', '.join(choices)}."
