"""Tells whether an engine's release still has the functions that the plugin wraps or leans on."""

import inspect
import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.targets.engine import PLUGIN
from megatron_nvfp4.targets.settings import ROLLOUT_VARIABLE, is_switched_on

_logger = logging.getLogger(__name__)


def register_or_stop(
    engine: str,
    tested: Sequence[str],
    relied_on: Callable[[], Mapping[str, Sequence[str]]],
    register: Callable[[], None],
) -> None:
    """`relied_on` gives each function's dotted name, with the parameters in use.

    Without the plugin an engine refuses its flag. A framework's engine has no flag, and SGLang would only
    log an exception, so there the process ends.
    """
    try:
        changed = next((target for target, names in relied_on().items() if not _has(target, names)), None)
        if changed:
            raise InputError(
                f"--quantization {PLUGIN} is not available in {engine} {version(engine.lower())}, whose "
                f"{changed} differs from that of the releases that were tested. Install "
                f"{', '.join(tested[:-1])} or {tested[-1]}."
            )
        register()
    except Exception as error:
        if is_switched_on(ROLLOUT_VARIABLE, os.environ):
            sys.exit(f"{error}\n{ROLLOUT_VARIABLE} is on, so this engine must not start without the plugin.")
        if not isinstance(error, InputError):
            raise
        _logger.warning(error)


def _has(target: str, parameters: Sequence[str]) -> bool:
    try:
        return set(parameters) <= set(inspect.signature(pkgutil.resolve_name(target)).parameters)
    except (ImportError, AttributeError):
        return False
