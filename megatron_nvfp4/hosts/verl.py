"""verl's plugin, which each of its processes imports. It does nothing unless MEGATRON_NVFP4_RECIPE is set.

verl hides a plugin's errors. But an engine that was told to quantize serves nothing without the trainer's
digests, so a job in which the rest of this failed stops at its first rollout.
"""

import os
import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from megatron_nvfp4.targets.settings import RECIPE_VARIABLE, ROLLOUT_VARIABLE

_ENGINES = "verl.workers.engine.megatron"
_OUR_ENGINE = "megatron_nvfp4.hosts.verl_engine"


class _AfterMegatronEngines(MetaPathFinder):
    """Ours is imported only after verl's own, since rollout servers should not load Megatron."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _ENGINES:
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), import_module(_OUR_ENGINE))
        return spec


if os.environ.get(RECIPE_VARIABLE):
    os.environ.setdefault(ROLLOUT_VARIABLE, "1")  # the engines' processes inherit it
    if _ENGINES in sys.modules:
        import_module(_OUR_ENGINE)
    else:
        sys.meta_path.insert(0, _AfterMegatronEngines())
