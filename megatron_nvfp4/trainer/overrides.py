"""Changes some methods of one built object, and nothing else about it."""

from functools import cache
from typing import Any


def extend(instance: Any, override: type) -> None:
    """Makes it an instance of a subclass, so parameters, hooks and checkpoint keys stay as they were."""
    if not isinstance(instance, override):
        base: Any = type(instance)
        instance.__class__ = _subclass(override, base)


@cache
def _subclass(override: type, base: type) -> type:
    # Python takes a class's memory layout from its first base, and that must be the instance's.
    layout = type(base.__name__, (base,), {})
    # Megatron-Bridge tells how a weight is split by the name of its module's class.
    return type(base.__name__, (layout, override, base), {})


def extend_beneath(instance: Any, override: type, ancestor: type) -> None:
    """As `extend`, but the instance's own methods stay in front, and reach the override through `super`."""
    base: Any = type(instance)
    instance.__class__ = _subclass_beneath(override, base, ancestor)


@cache
def _subclass_beneath(override: type, base: type, ancestor: type) -> type:
    between = _subclass(override, ancestor)
    return between if base is ancestor else type(base.__name__, (base, between), {})
