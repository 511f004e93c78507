"""Reward functions, by name. Each takes the response's text and the prompt's label, and may ask for more."""

import asyncio
import inspect
import math
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from megatron_nvfp4.errors import InputError, RunError, suggest
from megatron_nvfp4.tasks.thoughts import after_thinking

_ENTRY_POINT_GROUP = "megatron_nvfp4.rewards"
# Loaded by name, since Math-Verify takes a second to import.
_MATH = EntryPoint("math", "megatron_nvfp4.tasks.math_reward:same_answer", _ENTRY_POINT_GROUP)
_REWARDS: dict[str, Callable[..., Any]] = {}
_EXTRAS = ("row", "truncated")
_ONLY_BY_NAME = ("in_thought",)
_TOTALS = ("reward", "score")  # the latter is verl's


@dataclass(frozen=True)
class Score:
    total: float
    parts: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


class Reward:
    """Calls a user's function with what it asks for, and checks what it returns."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._function, self._extras = name, function, _extras_of(name, function)

    @property
    def reads_row(self) -> bool:
        return "row" in self._extras

    def __call__(self, response: str, label: object, **extras: Any) -> float:
        """Takes the keywords of `score`."""
        return self.score(response, label, **extras).total

    def score(
        self,
        response: str,
        label: object,
        *,
        row: Mapping[str, Any] | None = None,
        truncated: bool = False,
        in_thought: bool = False,
    ) -> Score:
        extras = {"row": {} if row is None else row, "truncated": truncated, "in_thought": in_thought}
        result = self._function(response, str(label), **{name: extras[name] for name in self._extras})
        if inspect.isawaitable(result):
            result = _wait_for(result)
        named = dict(result) if isinstance(result, Mapping) else {"reward": result}
        texts = {name: text for name, text in named.items() if isinstance(text, str) and name not in _TOTALS}
        numbers = {name: part for name, part in named.items() if name not in texts}
        if not numbers or not all(
            hasattr(part, "__float__") and math.isfinite(part) for part in numbers.values()
        ):
            raise RunError(
                f"The reward '{self.name}' gave {result!r:.200} for label {label!r:.80}; it must give a "
                "finite number, or a mapping from names to such numbers and, beside them, to texts."
            )
        parts = {str(name): float(part) for name, part in numbers.items()}
        total = next((name for name in _TOTALS if name in parts), None)
        reward = parts.pop(total) if total else sum(parts.values())
        return Score(reward, parts, {str(name): str(text) for name, text in texts.items()})


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    async def result() -> Any:
        return await awaitable

    future = asyncio.run_coroutine_threadsafe(result(), _event_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, since a reward's client is bound to its loop. Its thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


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
    """The keywords that the function names after its first two arguments. `**options` takes `_EXTRAS`."""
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
    offered += [extra for extra in _ONLY_BY_NAME if extra in signature.parameters]
    extras = [extra for extra in offered if accepts(signature.bind_partial, extra)]
    if not accepts(signature.bind, *extras):
        raise InputError(
            f"The reward '{name}' takes {signature}. It must take a response and a label, and may also take "
            "`row`, `truncated` and `in_thought`."
        )
    return extras


@register_reward("exact")
def exact_match(response: str, label: str, in_thought: bool = False) -> float:
    answer = after_thinking(response, in_thought)
    return float(answer is not None and label.strip() in (answer.strip(), response.strip()))
