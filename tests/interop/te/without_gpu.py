"""Real TransformerEngine modules on a CPU: the device is pretended, and only kernel calls are replaced.

The replacements quantize as the quantizer object that TE hands them says, and log each product.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformer_engine.pytorch as te
from torch.overrides import TorchFunctionMode
from transformer_engine.pytorch.quantization import FP8GlobalStateManager
from transformer_engine.pytorch.tensor.mxfp8_tensor import MXFP8Tensor
from transformer_engine.pytorch.tensor.nvfp4_tensor import NVFP4Quantizer, NVFP4Tensor

from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.numerics import MXFP8, NVFP4, quantize
from megatron_nvfp4.numerics.linear import linear
from megatron_nvfp4.trainer.build.attention import CausalAttention
from tests.support.models import layout

CAPABILITY = SimpleNamespace(major=10, minor=0, multi_processor_count=148)


@dataclass
class Product:
    weight: torch.Tensor
    rows: int
    recipe: object
    quantizers: tuple


PRODUCTS = []


def format_of(quantizer):
    if not isinstance(quantizer, NVFP4Quantizer):
        return None if quantizer is None else MXFP8()
    assert not (quantizer.with_rht or quantizer.stochastic_rounding or quantizer.with_amax_reduction)
    return NVFP4(
        scaling="per_token" if quantizer.row_scaled_nvfp4 else "per_tensor",
        block="16x16" if quantizer.with_2d_quantization else "1x16",
        four_over_six=quantizer.nvfp4_4over6_err_mode.lower() if quantizer.nvfp4_use_4over6 else None,
        e4m3_max=quantizer.nvfp4_e4m3_max or 448,
    )


def _quantize(tensor, quantizer, output=None, *_):
    if output is None:
        fmt = format_of(quantizer)
        q = quantize(tensor, fmt)
        parts = {
            "rowwise_data": q.codes,
            "rowwise_scale_inv": q.scales,
            "quantizer": quantizer,
            "device": "cpu",
        }
        parts |= {"columnwise_data": None, "columnwise_scale_inv": None, "with_gemm_swizzled_scales": False}
        if isinstance(fmt, NVFP4):
            parts |= {
                "amax_rowwise": q.amax,
                "amax_columnwise": None,
                "row_scaled_nvfp4": quantizer.row_scaled_nvfp4,
            }
            output = NVFP4Tensor(tensor.shape, tensor.dtype, fp4_dtype=quantizer.dtype, **parts)
        else:
            output = MXFP8Tensor(tensor.shape, tensor.dtype, fp8_dtype=quantizer.dtype, **parts)
    output.source, output.made_by = tensor, quantizer
    return output


def _split_quantize(tensor, splits, quantizers, **_):
    return [_quantize(*pair) for pair in zip(tensor.split(splits), quantizers, strict=True)]


def _product(weight, x, bias):
    quantizers = tuple(getattr(operand, "made_by", None) for operand in (weight, x))
    weight, x = (getattr(operand, "source", operand) for operand in (weight, x))
    recipe = FP8GlobalStateManager.get_fp8_recipe() if FP8GlobalStateManager.is_fp8_enabled() else None
    PRODUCTS.append(Product(weight, x.shape[:-1].numel(), recipe, quantizers))
    numerics = LinearNumerics(weights=format_of(quantizers[0]), activations=format_of(quantizers[1]))
    return linear(x, weight, numerics, bias=bias if bias is not None and bias.numel() else None)


def _gemm(weight, x, *_, bias=None, **__):
    return _product(weight, x, bias), None, None, None


def _grouped_gemm(weights, inputs, out, *_, bias, **__):
    torch.cat([_product(*operands) for operands in zip(weights, inputs, bias, strict=True)], out=out[0])


def _regroup(source, target, source_rows, target_rows):
    target.zero_()
    for rows, room in zip(source.split(source_rows), target.split(target_rows), strict=True):
        kept = min(len(rows), len(room))
        room[:kept] = rows[:kept]


def _rms_norm(x, weight, eps, out, quantizer, *_):
    normal = torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return normal if quantizer is None else _quantize(normal, quantizer), None, torch.empty(len(x))


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


@contextmanager
def blackwell(**sizes):
    """Sets up a parallel layout, and yields it."""
    package = te.__name__
    replacements = {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.get_device_properties": lambda *_: CAPABILITY,
        "torch.cuda.get_device_capability": lambda *_: (CAPABILITY.major, CAPABILITY.minor),
        "torch.Tensor.is_cuda": property(
            lambda _: sys._getframe(1).f_globals["__name__"].startswith(package)
        ),
        "megatron.core.transformer.moe.moe_utils.te_general_gemm": None,
        "megatron.core.extensions.transformer_engine_spec_provider.TEDotProductAttention": CausalAttention,
        "transformer_engine_torch.quantize": _quantize,
        "transformer_engine_torch.split_quantize": _split_quantize,
        f"{package}.module._common._get_normalization_func": lambda *_: _rms_norm,
        "transformer_engine_torch.fused_multi_row_padding": _regroup,
        "transformer_engine_torch.fused_multi_row_unpadding": _regroup,
        f"{package}.ops.basic.rmsnorm.rmsnorm_fwd": _rms_norm,
        f"{package}.module.linear.general_gemm": _gemm,
        f"{package}.module.layernorm_linear.general_gemm": _gemm,
        f"{package}.module.grouped_linear.general_grouped_gemm": _grouped_gemm,
    }
    with layout(**sizes) as parallel, patch.dict(os.environ), ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        stack.enter_context(_CudaIsCpu())
        yield parallel
