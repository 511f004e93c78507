"""Quantizes one tensor with every implementation at hand, and compares the bytes with the reference's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics import MXFP8, NVFP4, quantize, reference
from megatron_nvfp4.recipe import FourOverSix, Precision
from megatron_nvfp4.study.doctor.check import (
    CannotRun,
    Status,
    default_device,
    import_optional,
    require_blackwell,
)
from megatron_nvfp4.targets.flashinfer import config_arguments
from megatron_nvfp4.targets.transformer_engine import recipe_arguments

type Bytes = tuple[Tensor, Tensor]  # codes and block scales

# Float32 sums of 16 terms, each the difference of two nearly equal values, agree to about this.
_TIE = 1e-5


@dataclass(frozen=True)
class Operand:
    precision: Precision
    is_weight: bool
    format: Format
    values: Tensor


def ours(operand: Operand) -> Bytes:
    packed = quantize(operand.values.to(default_device()), operand.format)
    return packed.codes, packed.scales


def transformer_engine_kernel(operand: Operand) -> Bytes:
    """Through the quantizers that TransformerEngine derives from the recipe object, as in training."""
    quantization = import_optional("transformer_engine.pytorch.quantization", "te")
    require_blackwell()
    state = quantization.RecipeState.create(te_recipe(operand.precision), mode="forward", num_quantizers=3)
    quantizer = state.make_quantizers()[1 if operand.is_weight else 0]
    quantizer.set_usage(rowwise=True, columnwise=False)
    packed = quantizer.quantize(operand.values.cuda())
    rows, columns = operand.values.shape
    return packed._rowwise_data, packed._rowwise_scale_inv[:rows, : columns // operand.format.block_size]


def te_recipe(precision: Precision) -> object:
    from megatron_nvfp4.trainer.quantize.te_backend import (
        build_recipe,  # imports Megatron, which takes seconds
    )

    try:
        recipe_arguments(precision)
    except InputError as refusal:
        raise CannotRun(str(refusal)) from None
    return build_recipe(precision)


def transformer_engine_reference(operand: Operand) -> Bytes:
    module = import_optional("transformer_engine.pytorch.custom_recipes.reference_nvfp4", "te")
    fmt = operand.format
    if isinstance(fmt, MXFP8):
        raise CannotRun("TransformerEngine has no CPU reference for MXFP8")
    packed = module.NVFP4QuantizerRef(
        dtype=module.reference_utils.Fp4Formats.E2M1,
        columnwise=False,
        quant_tile_shape=(16 if fmt.block == "16x16" else 1, 16),
        row_scaled_nvfp4=fmt.scaling == "per_token",
        nvfp4_use_4over6=fmt.four_over_six is not None,
        nvfp4_e4m3_max=fmt.e4m3_max,
        nvfp4_4over6_err_mode=(fmt.four_over_six or "mae").upper(),
        nvfp4_4over6_err_use_fast_math=fmt.fast_error,
    ).quantize(operand.values)
    return packed.data, packed.scale


def flashinfer_kernel(operand: Operand) -> Bytes:
    flashinfer = import_optional("flashinfer", "flashinfer")
    fmt = operand.format
    config = _flashinfer_config(fmt) if isinstance(fmt, NVFP4) else None
    require_blackwell()  # older GPUs have a build too, which returns zeros
    values = operand.values.cuda()
    if isinstance(fmt, MXFP8):
        return flashinfer.mxfp8_quantize(values, is_sf_swizzled_layout=False)
    codes, scales, *_ = flashinfer.nvfp4_quantize(
        values,
        _flashinfer_scale(operand.values, fmt).cuda(),
        sfLayout=flashinfer.SfLayout.layout_linear,
        per_token_activation=fmt.scaling == "per_token",
        backend="cute-dsl",  # the one that SGLang calls
        nvfp4_4over6=config,
    )
    return codes, scales


def flashinfer_reference(operand: Operand) -> Bytes:
    package, fmt, shape = "flashinfer.batch_invariant.quantization", operand.format, operand.values.shape
    if isinstance(fmt, MXFP8):
        module = import_optional(f"{package}.mx_reference", "flashinfer")
        codes, _, scales = module.quantize_mx_reference(operand.values, module.S.MXFP8)
        return codes, scales
    module = import_optional(f"{package}.nvfp4_reference", "flashinfer")
    config = _flashinfer_config(fmt)
    if fmt.fast_error:
        raise CannotRun("FlashInfer's CPU reference has no fast-error mode")
    search = config and module.S.Recipe(config.err_mode_name.lower(), config.e4m3_max)
    scale = _flashinfer_scale(operand.values, fmt)
    codes, scales, _ = module.quantize_reference(operand.values, scale, fmt.scaling == "per_token", search)
    return codes, module.unswizzle_sf_128x4(scales, *shape)


def _flashinfer_config(fmt: NVFP4) -> Any:
    if fmt.block == "16x16":
        raise CannotRun("FlashInfer has no 16x16 blocks")
    if fmt.four_over_six is None:
        return None
    search = FourOverSix(fmt.four_over_six, fmt.e4m3_max, fmt.fast_error)
    return import_optional("flashinfer", "flashinfer").NVFP44Over6Config(**config_arguments(search))


def _flashinfer_scale(values: Tensor, fmt: NVFP4) -> Tensor:
    if fmt.scaling == "per_token":
        return torch.tensor([1 / fmt.ceiling])
    # FlashInfer's own helper multiplies by a reciprocal, which rounds differently from this division.
    return torch.tensor([float(fmt.ceiling)]) / values.abs().max().float()


IMPLEMENTATIONS: dict[str, Callable[[Operand], Bytes]] = {
    "this package": ours,
    "TransformerEngine kernel": transformer_engine_kernel,
    "TransformerEngine CPU reference": transformer_engine_reference,
    "FlashInfer kernel": flashinfer_kernel,
    "FlashInfer CPU reference": flashinfer_reference,
}


def compare_bytes(operand: Operand, implementation: Callable[[Operand], Bytes]) -> tuple[Status, str]:
    found = implementation(operand)
    fmt, values = operand.format, operand.values.float()
    amax = None
    if isinstance(fmt, NVFP4):
        amax = values.abs().amax(1) if fmt.scaling == "per_token" else values.abs().max().view(1)
        expected = reference.quantize_nvfp4(values, amax, fmt)
    else:
        expected = reference.quantize_mxfp8(values)
    codes, scales = (a.cpu().view(torch.uint8).reshape(b.shape) for a, b in zip(found, expected, strict=True))
    differs = (scales != expected[1]) | (codes != expected[0]).view(*scales.shape, -1).any(-1)
    count = f"{int(differs.sum()):,} of {differs.numel():,} blocks differ"
    if not differs.any():
        return "passed", f"all {differs.numel():,} blocks equal the reference's"

    exact_search = isinstance(fmt, NVFP4) and fmt.four_over_six and not fmt.fast_error
    if exact_search and amax is not None and amax.numel() == 1 and implementation in _OTHER_ERROR_FORMULA:
        errors = [_block_errors(values, each, amax, fmt)[differs] for each in ((codes, scales), expected)]
        # Only the other candidate of a tie is excused: other codes under the same scale are not.
        if (scales != expected[1])[differs].all() and errors[0].allclose(errors[1], rtol=_TIE, atol=0):
            return "explained", (
                f"{count}, each a tie between 4 and 6. With a per-tensor scale, FlashInfer measures the "
                "exact error as p*(1/G) and TransformerEngine as (p*amax)/ceiling, which round apart. "
                "Exported and synced weights are quantized on the trainer's side, and are not affected."
            )
    return "failed", f"{count} from the reference's"


_OTHER_ERROR_FORMULA = (flashinfer_kernel, flashinfer_reference)


def _block_errors(values: Tensor, packed: Bytes, amax: Tensor, fmt: Format) -> Tensor:
    assert isinstance(fmt, NVFP4)
    restored = reference.products(*packed, fmt).double() * (amax.double() / fmt.ceiling)
    distance = (restored - values).abs().unflatten(1, (-1, fmt.block_size))
    return distance.pow(2 if fmt.four_over_six == "mse" else 1).sum(-1)
