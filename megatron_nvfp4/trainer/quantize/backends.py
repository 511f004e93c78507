"""Chooses a back end and says why. One that is asked for and missing is an error."""

import os
from dataclasses import dataclass, fields
from importlib.util import find_spec
from typing import Any

import torch

from megatron_nvfp4.errors import InputError, Refusal, suggest
from megatron_nvfp4.recipe import Precision, PrecisionPlan
from megatron_nvfp4.targets.limits import Setup, require_within_limits
from megatron_nvfp4.targets.settings import BACKEND_VARIABLE
from megatron_nvfp4.targets.transformer_engine import process_environment, recipe_arguments

BACKENDS = ("auto", "te", "triton", "reference")


@dataclass(frozen=True)
class Backend:
    name: str
    reason: str


def choose_backend(requested: str, plan: PrecisionPlan, bitwise: bool = False) -> Backend:
    named = os.environ.get(BACKEND_VARIABLE, "").strip().lower() if requested == "auto" else ""
    requested, where = named or requested, f" in {BACKEND_VARIABLE}" * bool(named)
    if requested not in BACKENDS:
        raise InputError(f"Unknown back end '{requested}'{where}. {suggest(requested, BACKENDS)}")
    require_within_limits(Setup(plan=plan, bitwise=bitwise, backend=requested))
    if requested == "auto":
        if not torch.cuda.is_available():
            return Backend("reference", "there is no CUDA device")
        obstacle = "bitwise mode shares its kernels with the sampler" if bitwise else _obstacle("te", plan)
        if obstacle is None:
            return Backend("te", "this is a Blackwell GPU with TransformerEngine")
        if missing := _obstacle("triton", plan):
            raise InputError(f"No back end can run here: {obstacle}, and {missing}.")
        return Backend("triton", obstacle)
    if obstacle := _obstacle(requested, plan):
        raise InputError(
            f"The {requested} back end cannot run here: {obstacle}. Use 'auto'{where} for one that can."
        )
    return Backend(requested, f"it was asked for{where}")


def te_recipe_class(precision: Precision) -> Any:
    from transformer_engine.common import recipe

    name, arguments = recipe_arguments(precision)
    recipe_class = getattr(recipe, name, None)
    # The constructor ignores keywords that it does not know.
    known = {field.name for field in fields(recipe_class)} if recipe_class else set()
    if missing := sorted(set(arguments) - known):
        raise Refusal(
            f"This TransformerEngine has no {name} with {', '.join(missing)}",
            "Install transformer-engine 2.21 or later for the te back end",
        )
    return recipe_class


def _obstacle(backend: str, plan: PrecisionPlan) -> str | None:
    if backend == "reference":
        return None
    if not torch.cuda.is_available():
        return "there is no CUDA device"
    major, minor = torch.cuda.get_device_capability()
    if backend == "triton":
        if major < 8:
            return f"the Triton kernels need compute capability 8.0, and this GPU has {major}.{minor}"
        return None if find_spec("triton") else "Triton is not installed"
    if major < 10:
        return (
            f"TransformerEngine's block formats need Blackwell, and this GPU has capability {major}.{minor}"
        )
    if not find_spec("transformer_engine"):
        return "TransformerEngine is not installed (the `te` extra has it)"
    try:
        process_environment(plan)
        for precision in plan.precisions():
            if precision.quantized:
                te_recipe_class(precision)
    except Refusal as refusal:
        return f"{refusal.cause}. {refusal.remedy}"
    return None
