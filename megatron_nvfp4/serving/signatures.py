"""Tells whether an engine's release still has the functions that the plugin wraps or leans on."""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence


def first_difference(relied_on: Mapping[str, Sequence[str]]) -> str | None:
    """`relied_on` gives each function's dotted name, with the parameters that the plugin passes or reads."""
    for target, parameters in relied_on.items():
        try:
            if not set(parameters) <= set(inspect.signature(pkgutil.resolve_name(target)).parameters):
                return target
        except (ImportError, AttributeError):
            return target
    return None
