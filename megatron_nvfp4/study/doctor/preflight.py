"""A preflight: does this machine, with its libraries and variables, compute what the recipe says?"""

import contextlib
import os
import platform
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import metadata

import torch

from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.variables import KNOWN, Variables
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.recipe import ModelLayout, Precision, PrecisionPlan, Recipe, load_recipe, resolve
from megatron_nvfp4.recipe.definition import Rule
from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.recipe.layout import MODULE_GROUPS
from megatron_nvfp4.study.doctor import cache, expert, quantizers
from megatron_nvfp4.study.doctor.check import Check, Status, run_check, sample_tensor
from megatron_nvfp4.study.doctor.engine import Engine, check_engine
from megatron_nvfp4.targets import flashinfer, sglang, transformer_engine
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE

_PACKAGES = (
    "megatron-nvfp4",
    "torch",
    "triton",
    "megatron-core",
    "transformer-engine",
    "flashinfer-python",
    "sglang",
    "vllm",
)
_WEIGHT_SHAPE = (1536, 2048)  # an expert's gate and up in Qwen3-30B-A3B: enough blocks to meet rare ties
_ACTIVATION_SHAPE = (256, 2048)


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    found["gpu"] = None
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        found["gpu"] = (
            f"{torch.cuda.get_device_name()}, capability {major}.{minor}, CUDA {torch.version.cuda}"
        )
    return found


def run_checks(recipe: Recipe, backend: str = "auto", engine: Engine | None = None) -> Iterator[Check]:
    precisions = recipe.linear_precisions
    plan = _layer_for_each(precisions, recipe)
    yield run_check("variables", _stray_variables, recipe, plan, dict(os.environ))
    yield (chosen := run_check("back end", _backend, backend, plan))
    if engine:
        yield from check_engine(engine, precisions)
    for precision in precisions:
        if chosen.status == "failed":
            yield Check(f"{precision.name} numerics", "not run", "there is no working back end")
            continue
        # The kernels read these as they run. Stray values were reported above.
        with _environment(_switches(precision)):
            checks = list(_check_numerics(precision))
        yield from checks
    for fmt in cache.cache_formats(recipe):
        keys, values = (type(part).__name__ if part else "BF16" for part in (fmt.keys, fmt.values))
        for name, compare in (("bytes", cache.compare_rows), ("attention", cache.compare_attention)):
            yield run_check(f"kv_cache with {keys} keys and {values} values: {name}", compare, fmt)


def _layer_for_each(precisions: list[Precision], recipe: Recipe) -> PrecisionPlan:
    """The checks concern precisions and need no model, so a stand-in has one layer for each."""
    rules = [
        Rule(precision=each, layers=LayerSelection.parse(index)) for index, each in enumerate(precisions)
    ]
    layout = ModelLayout((frozenset(MODULE_GROUPS["routed_experts"]),) * len(precisions))
    return resolve(replace(recipe, precisions=tuple(precisions), rules=tuple(rules)), layout)


def _check_numerics(precision: Precision) -> Iterator[Check]:
    numerics = precision.numerics
    for role, fmt, shape in (
        ("weights", numerics.weights, _WEIGHT_SHAPE),
        ("activations", numerics.activations, _ACTIVATION_SHAPE),
    ):
        if fmt is not None:
            operand = quantizers.Operand(precision, role == "weights", fmt, sample_tensor(*shape, seed=0))
            for name, quantizer in quantizers.IMPLEMENTATIONS.items():
                yield run_check(
                    f"{precision.name} {role}: {name}", quantizers.compare_bytes, operand, quantizer
                )
    for name, run in expert.IMPLEMENTATIONS.items():
        yield run_check(f"{precision.name} expert: {name}", expert.compare_expert, precision, numerics, run)


def _backend(requested: str, plan: PrecisionPlan) -> tuple[Status, str]:
    # Imported here, so that a Megatron that cannot be imported is a failed check and not a crash.
    with warnings.catch_warnings(action="ignore"):  # it lists every optional package that it lacks
        from megatron_nvfp4.trainer.quantize.backends import choose_backend

    backend = choose_backend(requested, plan)
    return "passed", f"{backend.name}, because {backend.reason}"


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _switches(precision: Precision) -> dict[str, str]:
    searches = (precision.weight_four_over_six, precision.activation_four_over_six)
    fast = any(search and search.fast_error for search in searches)
    return {
        transformer_engine.FAST_MATH: "0",
        transformer_engine.FAST_ERROR: str(int(fast)),
        flashinfer.NO_FAST_MATH: "1",
    }


def _stray_variables(recipe: Recipe, plan: PrecisionPlan, env: Mapping[str, str]) -> tuple[Status, str]:
    """An unset variable is no fault here: the plugin needs none, and `audit` checks a launch for gaps."""
    wanted: dict[str, set[str]] = {}
    for precision in plan.recipe.precisions:
        values = sglang.variables(precision)
        with contextlib.suppress(InputError):  # what TransformerEngine cannot express, it never runs
            values |= transformer_engine.variables(plan, precision)
        for name, value in values.items():
            wanted.setdefault(name, set()).add(value)
    present = [name for name in KNOWN if name in env]
    problems = [
        f"{name}={env[name]}, but the recipe needs {' or '.join(sorted(wanted[name]))}. Unset or correct it."
        for name in present
        if name in wanted and (env[name].upper() if name.endswith("_MODE") else env[name]) not in wanted[name]
    ]
    if env.get(RECIPE_VARIABLE) and load_recipe(env[RECIPE_VARIABLE]).rules != recipe.rules:
        problems.append(
            f"{RECIPE_VARIABLE}={env[RECIPE_VARIABLE]} names another recipe. Unset or correct it."
        )
    report = Report()
    Variables(env, report).report_misspellings()
    if problems := problems + [finding.message for finding in report.findings]:
        return "failed", " ".join(problems)
    return "passed", f"none contradicts the recipe (set: {', '.join(present) or 'none'})"
