"""Rules written in Python. A recipe names them; it never imports code."""

from collections.abc import Callable

from megatron_nvfp4.errors import InputError, suggest

ENTRY_POINT_GROUP = "megatron_nvfp4.rules"

type RuleFunction = Callable[..., bool]

_registered: dict[str, RuleFunction] = {}


def register_rule(name: str, function: RuleFunction) -> None:
    """Lets recipes say `rule: NAME`.

    `function(site, layout, **options)` says whether the rule applies to `site`, which has `.layer`,
    `.module` and `.mtp`. It must give the same answer in every process.
    """
    if _registered.setdefault(name.lower(), function) is not function:
        raise InputError(f"A rule named '{name}' is already registered. Choose another name.")


def find_rule(name: str) -> RuleFunction:
    if name in _registered:
        return _registered[name]
    from importlib.metadata import entry_points  # slow, and most recipes never need it

    installed = {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name in installed:
        return installed[name].load()
    known = sorted({*_registered, *installed})
    raise InputError(
        f"no Python rule is named '{name}'. Install a package with that entry point in the group "
        f"'{ENTRY_POINT_GROUP}', as examples/custom_rule is, or call register_rule in your own program. "
        f"{suggest(name, known) if known else ''}".rstrip()
    )
