"""verl's plugin, which each of its processes imports. It does nothing unless MEGATRON_NVFP4_RECIPE is set.

verl hides a plugin's errors. But an engine that was told to quantize serves nothing without the trainer's
digests, so a job in which the rest of this failed stops at its first rollout.
"""

import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from megatron_nvfp4.targets.framework_limits import VERL_ROLLOUT, require_within_framework_limits
from megatron_nvfp4.targets.settings import (
    BACKEND_VARIABLE,
    RECIPE_VARIABLE,
    ROLLOUT_VARIABLE,
    is_switched_on,
)


class _AfterImport(MetaPathFinder):
    """Waits until verl imports a module itself, since rollout servers should not load Megatron."""

    def __init__(self, module: str, then: Callable[[Any], object]) -> None:
        self._module, self._then = module, then

    def install(self) -> None:
        if self._module in sys.modules:
            self._then(sys.modules[self._module])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._module:
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), self._then(module))
        return spec


def refuse_trtllm(*_: Any, **__: Any) -> None:
    require_within_framework_limits("verl", {VERL_ROLLOUT: "trtllm"}.get)


def _register_engine(_: Any) -> None:
    import_module("megatron_nvfp4.hosts.verl_engine")


def _register_rollouts(rollouts: Any) -> None:
    if is_switched_on(ROLLOUT_VARIABLE, os.environ):
        rollouts._ROLLOUT_REGISTRY["sglang", "async"] = "megatron_nvfp4.hosts.verl_sglang.ConfirmingAdapter"
        rollouts._ROLLOUT_REGISTRY["trtllm", "async"] = f"{__name__}.refuse_trtllm"


def _pass_variables_on(constants: Any) -> None:
    """The workers of a running Ray cluster inherit nothing from this shell, and would all stay in BF16."""
    stock = constants.get_ppo_ray_runtime_env

    def with_our_variables(*arguments: Any, **options: Any) -> dict[str, Any]:
        job = json.loads(os.environ.get(constants.RAY_JOB_CONFIG_JSON_ENV_VAR, "{}"))
        passed = job.get("runtime_env", {}).get("env_vars", {})  # Ray refuses to be given these again
        names = {RECIPE_VARIABLE, ROLLOUT_VARIABLE, BACKEND_VARIABLE} & (os.environ.keys() - passed.keys())
        runtime = stock(*arguments, **options)
        return runtime | {"env_vars": runtime["env_vars"] | {name: os.environ[name] for name in names}}

    constants.get_ppo_ray_runtime_env = with_our_variables


if os.environ.get(RECIPE_VARIABLE):
    os.environ.setdefault(ROLLOUT_VARIABLE, "1")  # the engines' processes inherit it
    _AfterImport("verl.workers.engine.megatron", _register_engine).install()
    _AfterImport("verl.workers.rollout.base", _register_rollouts).install()
    _AfterImport("verl.trainer.constants_ppo", _pass_variables_on).install()
