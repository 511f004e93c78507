"""Reward functions, by name. Each takes the response's text and the prompt's label."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from importlib.metadata import entry_points

from megatron_nvfp4.errors import InputError, RunError, suggest

Reward = Callable[[str, str], float]

_ENTRY_POINT_GROUP = "megatron_nvfp4.rewards"
_EXPONENT_FORM = re.compile(r"-?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]{1,2}")
_REWARDS: dict[str, Reward] = {}


def register_reward(name: str) -> Callable[[Reward], Reward]:
    """A decorator that makes `reward: NAME` select the function. Packages can use an entry point instead."""

    def register(function: Reward) -> Reward:
        if _REWARDS.setdefault(name, function) is not function:
            raise InputError(f"A reward named '{name}' is already registered. Choose another name.")
        return function

    return register


def find_reward(name: str) -> Reward:
    offered = {entry.name: entry for entry in entry_points(group=_ENTRY_POINT_GROUP)}
    if name not in _REWARDS and name not in offered:
        raise InputError(f"No reward is named '{name}'. {suggest(name, sorted({*_REWARDS, *offered}))}")
    function = _REWARDS[name] if name in _REWARDS else offered[name].load()

    def checked(response: str, label: str) -> float:
        score = function(response, label)
        if not hasattr(score, "__float__") or not math.isfinite(score):
            raise RunError(
                f"The reward '{name}' gave {score!r} for label {label!r}; it must give a finite number."
            )
        return float(score)

    return checked


@register_reward("exact")
def exact_match(response: str, label: str) -> float:
    return float(response.strip() == label.strip())


@register_reward("math")
def same_mathematical_answer(response: str, label: str) -> float:
    from math_verify import parse, verify

    if _EXPONENT_FORM.fullmatch(label):  # as JSON spells small numbers; LaTeX would read Euler's e
        label = f"{Decimal(label):f}"
    is_delimited = "$" in label.replace(r"\$", "")
    return float(verify(parse(label if is_delimited else f"${label}$"), parse(response)))
