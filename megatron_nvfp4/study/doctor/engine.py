"""Does an engine's environment, on this machine, have what it needs to serve a recipe?"""

import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from megatron_nvfp4.recipe import Precision
from megatron_nvfp4.study.doctor.check import CannotRun, Check, Status, require_blackwell, run_check
from megatron_nvfp4.targets import vllm
from megatron_nvfp4.targets.engine import PLUGIN

# The group in which each engine looks for plugins, and the module that lists its quantization methods.
_HOOKS = {
    "sglang": ("sglang.srt.plugins", "sglang.srt.layers.quantization"),
    "vllm": ("vllm.general_plugins", "vllm.model_executor.layers.quantization"),
}
# These two run in the engine's interpreter, which may lack this package.
_VERSIONS = """
import json
from importlib import metadata
names = (one.name for one in metadata.distributions())
print(json.dumps({name.lower().replace("_", "-"): metadata.version(name) for name in names if name}))
"""
_METHODS = """
import importlib, json, sys
from importlib import metadata
name, group, module = sys.argv[1:]
for entry in metadata.entry_points(group=group, name=name):
    entry.load()()
print(json.dumps(list(importlib.import_module(module).QUANTIZATION_METHODS)))
"""
_SECONDS = 600  # an engine imports slowly from a cluster's shared disk


@dataclass(frozen=True)
class Engine:
    name: str
    python: str
    plugin: bool


def check_engine(engine: Engine, precisions: list[Precision]) -> Iterator[Check]:
    installed: dict[str, str] = {}
    yield (found := run_check(f"engine: {engine.name}", _find, engine, installed))
    if found.status == "failed":
        return
    if engine.plugin:
        yield run_check("engine: serving plugin", _plugin, engine, installed)
        return
    for precision in precisions:
        yield run_check(f"engine: kernels for {precision.name}", _own_kernels, engine, installed, precision)


def _find(engine: Engine, installed: dict[str, str]) -> tuple[Status, str]:
    installed.update(_ask(engine, _VERSIONS)[0])
    if engine.name in installed:
        return "passed", f"version {installed[engine.name]}, in {engine.python}"
    return "failed", f"it is not installed for {engine.python}. Name its interpreter with --engine-python."


def _plugin(engine: Engine, installed: dict[str, str]) -> tuple[Status, str]:
    ours, theirs = metadata.version("megatron-nvfp4"), installed.get("megatron-nvfp4")
    if theirs != ours:
        has = f"megatron-nvfp4 {theirs}" if theirs else "no megatron-nvfp4"
        return "failed", f"the engine's environment has {has}. Install version {ours} there."
    methods, messages = _ask(engine, _METHODS, PLUGIN, *_HOOKS[engine.name])
    if PLUGIN in methods:
        return "passed", f"the engine takes --quantization {PLUGIN}"
    reasons = [line for line in messages.splitlines() if PLUGIN in line]
    return "failed", reasons[-1] if reasons else "it does not register. Install megatron-nvfp4 there again."


def _own_kernels(engine: Engine, installed: dict[str, str], precision: Precision) -> tuple[Status, str]:
    """As `emit` chooses them."""
    if engine.name == "vllm":
        vllm.variables(precision)  # refuses what vLLM cannot compute
        if precision.format == "nvfp4" and precision.activations == "bf16":
            return "passed", "vLLM's Marlin kernels need neither Blackwell nor FlashInfer"
    try:
        require_blackwell()
    except CannotRun as reason:
        return "failed", f"without --plugin, {engine.name} {reason}"
    if "flashinfer-python" not in installed:
        return "failed", "FlashInfer is not installed in the engine's environment. Install flashinfer-python."
    return (
        "passed",
        f"this is a Blackwell GPU, and the engine has FlashInfer {installed['flashinfer-python']}",
    )


def _ask(engine: Engine, script: str, *arguments: str) -> tuple[Any, str]:
    """What the script prints last, and its messages. `-P` keeps the working folder's packages out of it."""
    command = [engine.python, "-P", "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    if done.returncode or not done.stdout.strip():
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"{engine.python} failed: {last_line}")
    return json.loads(done.stdout.splitlines()[-1]), done.stderr
