"""The outcome of one of `doctor`'s checks."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import torch

type Status = Literal["passed", "explained", "failed", "not run"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


class CannotRun(Exception):
    """The check does not apply on this machine, or to this format."""


def run_check(name: str, check: Callable[..., tuple[Status, str]], *arguments: Any) -> Check:
    try:
        return Check(name, *check(*arguments))
    except CannotRun as reason:
        return Check(name, "not run", str(reason))
    except Exception as error:  # a library that is installed and breaks is what a preflight is for
        first_line = next(iter(str(error).strip().splitlines()), "")
        return Check(name, "failed", f"{type(error).__name__}: {first_line}")


def import_optional(module: str, extra: str) -> Any:
    package = module.partition(".")[0]
    if find_spec(package) is None:
        raise CannotRun(f"{package} is not installed (the `{extra}` extra has it)")
    return import_module(module)


def require_blackwell() -> None:
    if not torch.cuda.is_available():
        raise CannotRun("needs a Blackwell GPU, and there is no CUDA device")
    major, minor = torch.cuda.get_device_capability()
    if major < 10:
        raise CannotRun(f"needs a Blackwell GPU, and this one has compute capability {major}.{minor}")


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def sample_tensor(rows: int, columns: int, seed: int) -> torch.Tensor:
    """Gaussian rows of unequal size with a few large columns, so that a wrong scaling mode cannot pass."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, columns, generator=generator)
    values *= torch.randn(rows, 1, generator=generator).mul(0.5).exp()
    values[:, ::97] *= 8
    return (values / columns**0.5).bfloat16()
