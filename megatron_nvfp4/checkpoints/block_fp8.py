"""DeepSeek's FP8, which has one scale for each block of rows and columns."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError

SCALE_SUFFIX = "_scale_inv"


def fp8_block(folder: str | Path, declared: Any) -> tuple[int, int]:
    """From a config's `quantization_config`."""
    method = declared.get("quant_method", "fp8") if isinstance(declared, dict) else declared
    if method != "fp8":
        raise InputError(
            f"{folder} is already quantized ({method}). Use the BF16, FP16 or block FP8 checkpoint."
        )
    match declared.get("weight_block_size") or [128, 128]:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
        case other:
            raise InputError(f"{folder}: weight_block_size is {other}, not two sizes. Correct config.json.")


def scales_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], *(-(-width // size) for width, size in zip(shape[-2:], block, strict=False))


def decode_fp8(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    height, width = block
    scales = scales.float().repeat_interleave(width, -1)[..., : codes.shape[-1]]
    decoded = torch.empty_like(codes, dtype=torch.bfloat16)
    # A few bands at a time: the whole matrix in float32 would triple the memory.
    bands = max(2**24 // (codes.numel() // codes.shape[-2] * height), 1)
    for rows, part, factors in zip(
        decoded.split(bands * height, -2),
        codes.split(bands * height, -2),
        scales.split(bands, -2),
        strict=True,
    ):
        rows.copy_(part.float() * factors.repeat_interleave(height, -2)[..., : part.shape[-2], :])
    return decoded


class Fp8Stream:
    """Decodes a stream in which codes and scales may be far apart."""

    def __init__(self, block: tuple[int, int], device: torch.device) -> None:
        self._block, self._device = block, device
        self._waiting: dict[str, Tensor] = {}
        self._errors: list[str] = []

    def decode(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            stem = name.removesuffix(SCALE_SUFFIX)
            other = stem + SCALE_SUFFIX if name == stem else stem
            # NVFP4's block scales have the type of FP8's codes.
            if name == stem and (tensor.dtype != torch.float8_e4m3fn or name.endswith(".weight_scale")):
                yield name, tensor
            elif other not in self._waiting:
                self._waiting[name] = tensor.to("cpu", copy=True)
            else:
                pair = {name: tensor, other: self._waiting.pop(other)}
                codes, scales = (pair[key].to(self._device) for key in (stem, stem + SCALE_SUFFIX))
                if codes.ndim > 1 and scales.shape == scales_shape(codes.shape, self._block):
                    yield stem, decode_fp8(codes, scales, self._block)
                else:
                    self._errors.append(f"{stem} lacks a scale for each block of {self._block}")

    def finish(self) -> list[str]:
        """What was wrong since the last call."""
        problems = self._errors + [f"{name} came without its FP8 codes or scales" for name in self._waiting]
        self._waiting, self._errors = {}, []
        return problems
