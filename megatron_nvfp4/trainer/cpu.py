"""Lets Megatron-Core, which assumes CUDA, train on a CPU. Does nothing where there is a GPU."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

_PACKAGES_IN_USE = ("megatron.core.models.gpt", "megatron.core.optimizer", "megatron.core.pipeline_parallel")
_FACTORIES = ("tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange")


@contextmanager
def megatron_on_cpu() -> Iterator[None]:
    if torch.cuda.is_available():
        yield
        return
    with ExitStack() as stack:
        for name in _PACKAGES_IN_USE:
            import_module(name)
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.") and vars(module).get("torch") is torch:
                stack.enter_context(patch.object(module, "torch", _TorchWithoutCuda(name)))
        for target, replacement in _replacements().items():
            stack.enter_context(patch(target, replacement))
        routing = import_module("megatron.core.transformer.moe.moe_utils")
        vars(routing).setdefault("te_general_gemm", None)  # 0.16 defines it only with TransformerEngine
        # Compiling Megatron's small fused functions would need a C++ compiler and takes minutes.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(float32_products())
        yield


@contextmanager
def megatron_training_on_cpu() -> Iterator[None]:
    """`megatron.training` also picks a device, compiles kernels and reports GPU memory."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            import_module("megatron.training")
            for target, replacement in _training_replacements().items():
                stack.enter_context(patch(target, replacement, create=True))  # older checkouts lack some
        stack.enter_context(megatron_on_cpu())
        yield


@contextmanager
def float32_products() -> Iterator[None]:
    """Computes BF16 products in float32 and rounds once: without AVX-512, PyTorch's own are slow."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # PyTorch announces each overridden kernel
        for name in ("mm", "bmm", "addmm", "baddbmm"):
            original = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(_widened, original), "CPU", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


def _widened(kernel: Any, keys: Any, *operands: Tensor, **options: Any) -> Tensor:
    if any(operand.dtype != torch.bfloat16 for operand in operands):
        return kernel.call_boxed(keys, *operands, **options)
    return kernel.call_boxed(keys, *(operand.float() for operand in operands), **options).bfloat16()


def _replacements() -> dict[str, Any]:
    return {
        "torch.cuda.current_device": lambda: "cpu",
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.synchronize": _do_nothing,
        "torch.cuda.Stream": _Stream,
        "torch.cuda.current_stream": _Stream,
        "torch.cuda.stream": nullcontext,
        "torch.cuda.manual_seed": torch.default_generator.manual_seed,
        "torch.cuda.get_rng_state": _random_state,
        "torch.cuda.random.get_rng_state": _random_state,
        # Without the setter, replicas silently draw different numbers.
        "megatron.core.tensor_parallel.random._set_cuda_rng_state": _set_random_state,
        "torch.cuda.set_rng_state": _set_random_state,
        "megatron.core.transformer.moe.token_dispatcher.maybe_move_tensor_to_cpu": _to_host,
        "torch.Tensor.cuda": lambda tensor, *_, **__: tensor,
        "torch.Tensor.type": _cuda_type_names_for_megatron(Tensor.type),
    }


def _training_replacements() -> dict[str, Any]:
    from megatron.training import initialize_megatron

    def initialize(*args: Any, **kwargs: Any) -> Any:
        with patch("torch.cuda.device_count", lambda: 1):  # with none, it makes no groups or random streams
            return initialize_megatron(*args, **kwargs | {"allow_no_cuda": True})

    return {
        "megatron.training.training.initialize_megatron": initialize,
        "megatron.training.training.set_jit_fusion_options": _do_nothing,
        "megatron.training.training.warmup_training_kernels": _do_nothing,
        "torch.cuda.set_device": _do_nothing,
        "torch.cuda.get_device_properties": lambda *_: SimpleNamespace(major=10, minor=0),
    }


def _do_nothing(*_: Any, **__: Any) -> None:
    return None


def _random_state(*_: Any, **__: Any) -> Tensor:
    return torch.get_rng_state()


def _set_random_state(state: Tensor, *_: Any, **__: Any) -> None:
    torch.set_rng_state(state)


def _to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and isinstance(tensor, Tensor) else tensor


def _cuda_type_names_for_megatron(original: Callable[..., Any]) -> Callable[..., Any]:
    def type_(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        if isinstance(result, str) and sys._getframe(1).f_globals["__name__"].startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    return type_


class _Stream:
    """A stream, and the event recorded on it, for work that is already finished."""

    __init__ = synchronize = wait_stream = wait_event = wait = _do_nothing

    def record_event(self) -> "_Stream":
        return self


class _TorchWithoutCuda:
    """The `torch` module, except that tensors asked for on "cuda" are made on the CPU."""

    def __init__(self, user: str) -> None:
        for name in _FACTORIES:
            setattr(self, name, partial(self._create, getattr(torch, name)))
        if user.endswith("rotary_pos_embedding"):  # elsewhere `torch.device` must stay a type
            self.device = lambda *_: torch.device("cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def _create(factory: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)
