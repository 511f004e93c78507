"""Real TransformerEngine modules on a CPU: the device is pretended, and only kernel calls are replaced.

The replacements quantize as the quantizer object that TE hands them says, and log each product.
A quantized tensor keeps a copy of its source, so a weight that TE has cached goes stale as it would on a GPU.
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


@dataclass
class Made:
    origin: torch.Tensor
    values: torch.Tensor
    quantizer: object


PRODUCTS = []
QUANTIZED = []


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
    # On the codes, which are all that survives TE's `detach` and its saving for the backward.
    output._rowwise_data.made = Made(tensor, tensor.detach().clone(), quantizer)
    QUANTIZED.append(tensor)
    return output


def _split_quantize(tensor, splits, quantizers, **_):
    return [_quantize(*pair) for pair in zip(tensor.split(splits), quantizers, strict=True)]


def gather_and_quantize(tensor, group, *, quantizer, **_):
    """MXFP8's blocks lie within rows, so the order of the two makes no difference."""
    parts = [torch.empty_like(_made(tensor).values) for _ in range(group.size())]
    torch.distributed.all_gather(parts, _made(tensor).values, group=group)
    return _quantize(torch.cat(parts), quantizer), None


def _made(operand):
    return operand._rowwise_data.made if hasattr(operand, "_rowwise_data") else Made(operand, operand, None)


def _dequantize(tensor, **_):
    made = _made(tensor)
    return quantize(made.values, format_of(made.quantizer)).dequantize(made.values.dtype)


def _product(first, second, bias, layout):
    if layout != "TN":  # the backward, whose operands TE has dequantized
        assert {type(first), type(second)} <= {torch.Tensor, torch.nn.Parameter}
        return second @ first if layout == "NN" else second.flatten(0, -2).T @ first.flatten(0, -2)
    weight, x = _made(first), _made(second)
    recipe = FP8GlobalStateManager.get_fp8_recipe() if FP8GlobalStateManager.is_fp8_enabled() else None
    rows = x.values.shape[:-1].numel()
    PRODUCTS.append(Product(weight.origin, rows, recipe, (weight.quantizer, x.quantizer)))
    numerics = LinearNumerics(weights=format_of(weight.quantizer), activations=format_of(x.quantizer))
    return linear(x.values, weight.values, numerics, bias=bias if bias is not None and bias.numel() else None)


def _gemm(first, second, *_, bias=None, layout="TN", out=None, accumulate=False, **__):
    result = _product(first, second, bias, layout)
    if out is not None:
        result = out.add_(result) if accumulate else out.copy_(result)
    bias_gradient = second.flatten(0, -2).sum(0) if layout == "NT" and bias is not None else None
    return result, bias_gradient, None, None


def _grouped_gemm(firsts, seconds, out, *_, bias=None, layout="TN", single_output=False, **options):
    outs = out[0].split([len(_made(each).values) for each in seconds]) if single_output else out
    options = {"layout": layout, "accumulate": options.get("accumulate", False)}
    parts = zip(firsts, seconds, bias or [None] * len(outs), outs, strict=True)
    return out, [_gemm(a, b, bias=one, out=target, **options)[1] for a, b, one, target in parts], None


def _regroup(source, target, source_rows, target_rows):
    target.zero_()
    for rows, room in zip(source.split(source_rows), target.split(target_rows), strict=True):
        kept = min(len(rows), len(room))
        room[:kept] = rows[:kept]


def _normalized(x, weight, eps, zero_centred):
    gain = weight.float() + zero_centred
    return torch.nn.functional.rms_norm(x.float(), weight.shape, gain, eps).to(x.dtype)


def _rms_norm(x, weight, eps, out, quantizer, dtype, margin, zero_centred):
    normal = _normalized(x, weight, eps, zero_centred)
    # TE keeps the third result for the backward, which here needs only eps.
    return normal if quantizer is None else _quantize(normal, quantizer), None, torch.full((len(x),), eps)


@torch.enable_grad()
def _rms_norm_backward(gradient, x, eps, weight, margin, zero_centred):
    inputs = [tensor.detach().requires_grad_() for tensor in (x, weight)]
    normal = _normalized(*inputs, eps[0].item(), zero_centred)
    return torch.autograd.grad(normal, inputs, gradient.view_as(normal))


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.to:
            args = ["cpu" if isinstance(value, str) and value == "cuda" else value for value in args]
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
        f"{package}.ops.basic.rmsnorm.rmsnorm_bwd": _rms_norm_backward,
        "transformer_engine_torch.rmsnorm_bwd": _rms_norm_backward,
        f"{package}.tensor.nvfp4_tensor.NVFP4Tensor.dequantize": _dequantize,
        f"{package}.tensor.mxfp8_tensor.MXFP8Tensor.dequantize": _dequantize,
        f"{package}.module.linear.general_gemm": _gemm,
        f"{package}.module.layernorm_linear.general_gemm": _gemm,
        f"{package}.module.grouped_linear.general_grouped_gemm": _grouped_gemm,
    }
    with layout(**sizes) as parallel, patch.dict(os.environ), ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        stack.enter_context(_CudaIsCpu())
        yield parallel
