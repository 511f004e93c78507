"""Reward functions, by name. Each takes the response's text and the prompt's label, and may ask for more."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from megatron_nvfp4.errors import InputError, RunError, suggest

_ENTRY_POINT_GROUP = "megatron_nvfp4.rewards"
# Loaded by name, since Math-Verify takes a second to import.
_MATH = EntryPoint("math", "megatron_nvfp4.tasks.math_reward:same_answer", _ENTRY_POINT_GROUP)
_REWARDS: dict[str, Callable[..., Any]] = {}
_EXTRAS = ("row", "truncated")
_TOTALS = ("reward", "score")  # the latter is verl's


@dataclass(frozen=True)
class Score:
    total: float
    parts: dict[str, float] = field(default_factory=dict)


class Reward:
    """Calls a user's function with what it asks for, and checks what it returns."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._function, self._extras = name, function, _extras_of(name, function)

    def __call__(
        self, response: str, label: object, *, row: Mapping[str, Any] | None = None, truncated: bool = False
    ) -> float:
        return self.score(response, label, row=row, truncated=truncated).total

    def score(
        self, response: str, label: object, *, row: Mapping[str, Any] | None = None, truncated: bool = False
    ) -> Score:
        extras = {"row": {} if row is None else row, "truncated": truncated}
        result = self._function(response, str(label), **{name: extras[name] for name in self._extras})
        named = dict(result) if isinstance(result, Mapping) else {"reward": result}
        if not named or not all(
            hasattr(part, "__float__") and math.isfinite(part) for part in named.values()
        ):
            raise RunError(
                f"The reward '{self.name}' gave {result!r:.200} for label {label!r:.80}; it must give a "
                "finite number, or a mapping from names to such numbers."
            )
        parts = {str(name): float(part) for name, part in named.items()}
        total = next((name for name in _TOTALS if name in parts), None)
        return Score(parts.pop(total) if total else sum(parts.values()), parts)


def register_reward[F: Callable[..., Any]](name: str) -> Callable[[F], F]:
    """A decorator that makes `reward: NAME` select the function. Packages can use an entry point instead."""

    def register(function: F) -> F:
        if name == _MATH.name or _REWARDS.setdefault(name, function) is not function:
            raise InputError(f"A reward named '{name}' is already registered. Choose another name.")
        return function

    return register


def find_reward(name: str) -> Reward:
    """The reward that `reward: NAME` selects. Call it with a response and a label to get a number."""
    if name in _REWARDS:
        return Reward(name, _REWARDS[name])
    offered = {entry.name: entry for entry in (*entry_points(group=_ENTRY_POINT_GROUP), _MATH)}
    if name not in offered:
        raise InputError(f"No reward is named '{name}'. {suggest(name, sorted({*_REWARDS, *offered}))}")
    try:
        function = offered[name].load()
    except Exception as error:
        raise InputError(
            f"Cannot load the reward '{name}' from {offered[name].value}: {error!r}. Mend its package."
        ) from None
    return Reward(name, function)


def is_only_registered(name: str) -> bool:
    """Whether this process knows the reward, though a fresh one would not."""
    return name in _REWARDS and name not in ("exact", *entry_points(group=_ENTRY_POINT_GROUP).names)


def _extras_of(name: str, function: Callable[..., Any]) -> list[str]:
    """The keywords that the function names after its first two arguments. `**options` takes all."""
    try:
        signature = inspect.signature(function, follow_wrapped=True)
    except ValueError:  # written in C
        return []
    except TypeError:
        raise InputError(f"The reward '{name}' is no function. Name one.") from None

    def accepts(bind: Callable[..., Any], *keywords: str) -> bool:
        try:
            return bool(bind("", "", **dict.fromkeys(keywords)))
        except TypeError:
            return False

    # A decorator's `*args, **kwargs` says nothing about the function behind it.
    forwards = any(one.kind is one.VAR_POSITIONAL for one in signature.parameters.values())
    offered = [extra for extra in _EXTRAS if extra in signature.parameters or not forwards]
    extras = [extra for extra in offered if accepts(signature.bind_partial, extra)]
    if not accepts(signature.bind, *extras):
        raise InputError(
            f"The reward '{name}' takes {signature}. It must take a response and a label, and may also take "
            "`row` and `truncated`."
        )
    return extras


@register_reward("exact")
def exact_match(response: str, label: str) -> float:
    return float(response.strip() == label.strip())
