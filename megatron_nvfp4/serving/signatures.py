"""Tells whether an engine's release still has the functions that the plugin wraps or leans on."""

import inspect
import logging
import pkgutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version

from megatron_nvfp4.targets.engine import PLUGIN

_logger = logging.getLogger(__name__)


def fits_the_plugin(engine: str, tested: str, relied_on: Mapping[str, Sequence[str]]) -> bool:
    """Warns if it does not. `relied_on` gives each function's dotted name, with the parameters in use."""
    changed = next((target for target, parameters in relied_on.items() if not _has(target, parameters)), None)
    if changed:
        package = engine.lower()
        _logger.warning(
            f"--quantization {PLUGIN} is not available in {engine} {version(package)}, whose {changed} "
            f"differs from {engine} {tested}'s. Install {package}=={tested}."
        )
    return not changed


def _has(target: str, parameters: Sequence[str]) -> bool:
    try:
        return set(parameters) <= set(inspect.signature(pkgutil.resolve_name(target)).parameters)
    except (ImportError, AttributeError):
        return False
