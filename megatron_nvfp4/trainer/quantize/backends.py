"""Chooses a back end and says why. One that is asked for and missing is an error."""

from dataclasses import dataclass
from importlib.util import find_spec

import torch

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.targets.transformer_engine import process_environment, recipe_arguments

BACKENDS = ("auto", "te", "triton", "reference")


@dataclass(frozen=True)
class Backend:
    name: str
    reason: str


def choose_backend(requested: str, plan: PrecisionPlan, bitwise: bool = False) -> Backend:
    if requested not in BACKENDS:
        raise InputError(f"Unknown back end '{requested}'. {suggest(requested, BACKENDS)}")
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
            f"The {requested} back end cannot run here: {obstacle}. Use 'auto' for one that can."
        )
    return Backend(requested, "it was asked for")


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
                recipe_arguments(precision)
    except InputError as refusal:
        return str(refusal).rstrip(".")
    return None
