"""Overrides as Hydra reads them, for NeMo-RL and verl."""

import re

type Keys = dict[str, str | int | bool]


def overrides(keys: Keys) -> list[str]:
    return [f"++{key}={_value(value)}" for key, value in keys.items()]


def _value(value: str | int | bool) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    # Quotes keep "1" text, and let a path hold any character.
    return value if re.fullmatch(r"[A-Za-z]\w+", value) else '"' + value.replace('"', '\\"') + '"'
