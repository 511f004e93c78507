"""Runs the GPU back end on CPU tensors: in Triton's interpreter, or compiling without launching."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron_nvfp4.numerics import operators

GPU = "megatron_nvfp4.numerics.kernels.gpu"


@contextmanager
def gpu_kernels(major):
    """Sends the operators' CPU calls to the GPU back end."""
    kernel = operators._kernel
    kernel("gpu", "product")
    properties = SimpleNamespace(name="absent", major=major, multi_processor_count=2)
    hardware = sys.modules[f"{GPU}.hardware"].hardware
    tilings = sys.modules[f"{GPU}.tilings"].tilings
    hardware.cache_clear()
    tilings.cache_clear()
    with (
        mock.patch(f"{GPU}.products._compiled", set()),
        mock.patch.object(operators, "_kernel", lambda _, name: kernel("gpu", name)),
        mock.patch.object(torch.cuda, "get_device_properties", lambda _: properties),
    ):
        yield
    hardware.cache_clear()
    tilings.cache_clear()


@contextmanager
def compiling(capability):
    """Compiles each launch for a GPU that is not there. Yields the kernels, by their hash."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = kernel

    driver = mock.Mock()
    driver.get_current_device.return_value = f"sm_{capability}"
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    with (
        gpu_kernels(capability // 10),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield kernels


@contextmanager
def interpreting():
    """Runs kernels in Triton's interpreter, mended where it differs from the hardware.

    TRITON_INTERPRET=1 must have been set before Triton was imported.
    """
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    builder, handle, tl = interpreter.InterpreterBuilder, interpreter.TensorHandle, triton.language
    cast, patch_language = builder.cast_impl, interpreter._patch_lang

    def cast_with_rounding(self, source, to, *_):
        kinds = source.dtype.scalar, to.scalar
        if kinds == (tl.bfloat16, tl.float32):
            return handle(_from_bfloat16(source.data), tl.float32)
        if kinds == (tl.float32, tl.bfloat16):
            return handle(_to_bfloat16(source.data), tl.bfloat16)
        return cast(self, source, to)

    def dot_alike_for_all_rows(self, a, b, start, *_):
        # NumPy's float32 product rounds a row by its place in the matrix, which tensor cores do not.
        a, b = (cast_with_rounding(self, operand, tl.float32).data.astype(np.float64) for operand in (a, b))
        return handle((a @ b + start.data).astype(np.float32), tl.float32)

    def multiply(_, a, b):
        product = a.data * b.data
        return handle(np.where(np.isnan(product), np.abs(product), product), a.dtype.scalar)

    def fused(_, a, b, c):
        return handle((a.data.astype(np.float64) * b.data + c.data).astype(np.float32), tl.float32)

    def assembly(text, _, operands, kind, *__):
        arrays = np.broadcast_arrays(*(operand.handle.data for operand in operands))
        return _tensor(_INSTRUCTIONS[text.split()[0]](*(array.copy() for array in arrays)), kind)

    def call(self, *args, **options):
        # The interpreter patches the whole language again on every call, which takes most of its time.
        return self.rewrite()(*args, **options)

    def patch_everything(_):
        scope = patch_language(mock.Mock(__globals__={"tl": tl, "core": tl.core}))
        scope.set_attr(tl.tensor, "__bool__", _branch)
        scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        return scope

    with (
        gpu_kernels(9),
        # Nothing needs compiling ahead of its use.
        mock.patch(f"{GPU}.products._compiled", mock.MagicMock(__contains__=lambda *_: True)),
        np.errstate(all="ignore"),
        mock.patch.multiple(
            builder,
            cast_impl=cast_with_rounding,
            create_fp_to_fp=cast_with_rounding,
            create_dot=dot_alike_for_all_rows,
            create_fmul=multiply,
            create_fma=fused,
            create_minnumf=lambda self, a, b: self.binary_op(a, b, _skipping_nan(np.fmin)),
            create_maxnumf=lambda self, a, b: self.binary_op(a, b, _skipping_nan(np.fmax)),
        ),
        mock.patch.object(
            builder, "get_bf16", lambda _, v: handle(_to_bfloat16([v]), tl.bfloat16), create=True
        ),
        mock.patch.multiple(tl, inline_asm_elementwise=assembly, map_elementwise=_map_elementwise),
        mock.patch.multiple(
            libdevice, exp=lambda x: tl.exp(x), log1p=lambda x: _tensor(np.log1p(x.handle.data), tl.float32)
        ),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
        mock.patch.object(interpreter, "_patch_lang", patch_everything),
    ):
        yield


class _Diverged(Exception):
    pass


def _branch(condition):
    taken = condition.handle.data
    if taken.all() != taken.any():
        raise _Diverged(taken)
    return bool(taken.all())


def _map_elementwise(function, *arguments):
    """Runs all elements together, as a warp does, and again in two groups where they branch apart."""
    kinds, result_kinds = [argument.dtype for argument in arguments], []

    def run(columns):
        size = len(columns[0])
        padded = [np.resize(column, triton.next_power_of_2(size)) for column in columns]
        try:
            results = function(*map(_tensor, padded, kinds))
            result_kinds[:] = [result.dtype for result in results]
            return [result.handle.data[:size] for result in results]
        except _Diverged as branch:
            taken = branch.args[0][:size]
            parts = [run([column[group] for column in columns]) for group in (taken, ~taken)]
            order = np.argsort(np.argsort(~taken, kind="stable"))
            return [np.concatenate(pair)[order] for pair in zip(*parts, strict=True)]

    results = run([argument.handle.data for argument in arguments])
    return tuple(map(_tensor, results, result_kinds))


def _tensor(data, kind):
    handle = triton.runtime.interpreter.TensorHandle(data, kind)
    return triton.language.tensor(handle, triton.language.block_type(kind, list(data.shape)))


def _skipping_nan(choose):
    # NumPy lets a signalling NaN through.
    return lambda a, b: choose(np.where(a != a, b, a), np.where(b != b, a, b))


def _from_bfloat16(halves):
    return (halves.astype(np.uint32) << 16).view(np.float32)


def _to_bfloat16(values):
    return torch.tensor(np.array(values, np.float32)).bfloat16().view(torch.uint16).numpy()


def _multiply_add_pairs(*words):
    a, b, c = (_from_bfloat16(word.view(np.uint16)) for word in words)
    return _to_bfloat16(a * b + c).view(np.uint32)


def _permute_bytes(low, high, selector):
    both = low.astype(np.uint64) | high.astype(np.uint64) << 32
    return sum((both >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i for i in range(4)).astype(np.uint32)


_INSTRUCTIONS = {
    "fma.rn.bf16x2": _multiply_add_pairs,
    "lop3.b32": lambda inside, outside, mask: inside & mask | outside & ~mask,
    "mul.rn.f32": np.multiply,
    "prmt.b32": _permute_bytes,
    "rcp.approx.ftz.f32": np.reciprocal,
}
