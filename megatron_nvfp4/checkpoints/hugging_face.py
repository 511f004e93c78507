"""A Hugging Face checkpoint in BF16, FP16, FP32 or block FP8, with its experts apart or stacked."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megatron_nvfp4.checkpoints.source import require_finite
from megatron_nvfp4.checkpoints.tensor_files import TensorFiles
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.family import StackedExperts
from megatron_nvfp4.models.shapes import EXPERT, Linear, ModelShapes
from megatron_nvfp4.packing.modelopt import model_tensors

_SCALE = "_scale_inv"
_FP8 = "F8_E4M3"
_FLOATS = ("BF16", "F16", "F32")


class HuggingFaceSource:
    """`shortened`: the config was given fewer layers on purpose, so the checkpoint may hold more."""

    def __init__(self, folder: Path, shapes: ModelShapes, *, shortened: bool = False) -> None:
        self._folder, self._shapes = folder, shapes
        self._apart = tuple(f"{name}." for name in (*shapes.mtp_layer_names, *shapes.family.other_modules))
        self._block = _fp8_block(folder, shapes)
        files = TensorFiles(folder, self._apart)  # SGLang loads GLM's MTP layer from outside the index
        self._files, self._read_stored, self._unread = files.tensors, files.read, files.unread
        self._unclaimed = dict.fromkeys(self._files)
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._find_stacked_experts()
        for template, shape in model_tensors(shapes):
            for expert in range(shapes.experts if EXPERT in template else 1):
                name = template.replace(EXPERT, str(expert))
                if name not in self._readers:
                    self._readers[name] = partial(self._decoded, self._claim(name, shape))
        self._others = [] if shortened else self._claim_others()
        self._readers |= {name: partial(self._decoded, name) for name in self._others}

    def read(self, name: str) -> Tensor:
        return require_finite(self._readers[name](), f"{self._folder}: {name}")

    def other_names(self) -> Iterable[str]:
        return self._others

    def omissions(self) -> Iterator[str]:
        for path, name in self._unread.items():
            yield f"{path} holds {name}, which transformers would not load, so it is left out."
        for layer in self._shapes.mtp_layer_names:
            if not any(name.startswith(f"{layer}.") for name in self._others):
                yield f"config.json declares the MTP layer {layer}, which {self._folder} lacks."

    def _stored_name(self, name: str) -> str | None:
        return next((known for known in self._shapes.family.spellings_of(name) if known in self._files), None)

    def _claim(self, name: str, shape: tuple[int, ...]) -> str:
        stored = self._stored_name(name)
        if stored is None:
            raise InputError(f"{self._folder} has no tensor {name}. Check that the download is complete.")
        found = self._files[stored]
        if found.dtype not in (*_FLOATS, _FP8):
            raise InputError(
                f"{self._folder}: {stored} is {found.dtype}, so it is already quantized. Use the "
                "BF16, FP16 or block FP8 checkpoint."
            )
        if found.shape != shape:
            raise InputError(
                f"{self._folder}: {stored} has shape {found.shape}, but config.json implies {shape}. "
                "Use the config that belongs to these weights."
            )
        self._take(stored)
        return stored

    def _take(self, name: str) -> None:
        self._unclaimed.pop(name, None)
        tensor = self._files[name]
        if tensor.dtype != _FP8:
            return
        blocks = [-(-width // block) for width, block in zip(tensor.shape[-2:], self._block, strict=False)]
        scales, needed = self._files.get(name + _SCALE), (*tensor.shape[:-2], *blocks)
        if (
            scales is None
            or scales.shape != needed
            or len(blocks) != 2
            or scales.dtype not in (*_FLOATS, "F8_E8M0")
        ):
            raise InputError(
                f"{self._folder}: {name} is FP8, but {name}{_SCALE} is missing or is not {needed} floats, "
                f"one for each block of {self._block}. Only DeepSeek-style block FP8 can be decoded."
            )
        self._unclaimed.pop(name + _SCALE, None)

    def _claim_others(self) -> list[str]:
        self._unclaimed.pop("lm_head.weight", None)  # still here only if it is tied to the embedding
        others = [name for name in self._unclaimed if name.removesuffix(_SCALE) == name]
        for name in others:
            if len(self._files[name].shape) > 1 and not name.startswith(self._apart):
                raise InputError(
                    f"{self._folder} holds {name}, which config.json does not describe. Use the config that "
                    "belongs to these weights."
                )
            self._take(name)
        return others

    def _find_stacked_experts(self) -> None:
        modules: dict[tuple[str, str], list[Linear]] = {}
        for linear in self._shapes.linears:
            if linear.routed and linear.layer is not None and not linear.mtp:
                modules.setdefault((self._shapes.layer_names[linear.layer], str(linear.module)), []).append(
                    linear
                )
        for (layer, module), parts in modules.items():
            for stack in self._shapes.family.stacked_experts:
                name = f"{layer}.{stack.fc1 if module.endswith('fc1') else stack.fc2}"
                if self._stored_name(name):
                    self._split_stack(name, stack, parts)

    def _split_stack(self, name: str, stack: StackedExperts, parts: list[Linear]) -> None:
        experts, rows, columns = parts[0].copies, parts[0].rows * len(parts), parts[0].columns
        shape = (experts, columns, rows) if stack.transposed else (experts, rows, columns)
        stacks = {"weight": self._claim(name, shape)}
        if parts[0].bias:
            stacks["bias"] = self._claim(f"{name}_bias", (experts, rows))

        def read(stored: str, expert: int, part: int) -> Tensor:
            whole = self._decoded(stored, expert)
            whole = whole.t() if stack.transposed else whole
            rows = whole[part :: len(parts)] if stack.interleaved else whole.chunk(len(parts))[part]
            return rows.clone(memory_format=torch.contiguous_format)

        for kind, stored in stacks.items():
            for part, linear in enumerate(parts):
                for expert in range(experts):
                    self._readers[f"{linear.name_of(expert)}.{kind}"] = partial(read, stored, expert, part)

    def _decoded(self, name: str, expert: int | None = None) -> Tensor:
        read = partial(self._read_stored, index=expert)
        tensor = read(name)
        if tensor.dtype != torch.float8_e4m3fn:
            return tensor
        height, width = self._block
        scales = read(name + _SCALE).float().repeat_interleave(width, -1)[..., : tensor.shape[-1]]
        decoded = torch.empty_like(tensor, dtype=torch.bfloat16)
        # A band at a time: the whole matrix in float32 would triple the memory.
        for band, codes, factors in zip(
            decoded.split(height, -2), tensor.split(height, -2), scales.split(1, -2), strict=True
        ):
            band.copy_(codes.float() * factors)
        return decoded


def _fp8_block(folder: Path, shapes: ModelShapes) -> tuple[int, int]:
    declared = shapes.config.get("quantization_config") or shapes.text_config.get("quantization_config") or {}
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
