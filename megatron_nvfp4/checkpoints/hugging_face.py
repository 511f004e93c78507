"""A Hugging Face checkpoint in BF16, FP16, FP32, block FP8 or INT4, with its experts apart or stacked."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.checkpoints.block_fp8 import SCALE_SUFFIX, decode_fp8, fp8_block, scales_shape
from megatron_nvfp4.checkpoints.int4 import decode_int4, int4_group
from megatron_nvfp4.checkpoints.source import require_finite
from megatron_nvfp4.checkpoints.tensor_files import TensorFiles
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes
from megatron_nvfp4.models.weight_names import WeightId, WeightNames
from megatron_nvfp4.packing.modelopt import model_tensors
from megatron_nvfp4.packing.tensor_names import ExpertStack, expert_stacks

_FP8 = "F8_E4M3"
_FLOATS = ("BF16", "F16", "F32")


class HuggingFaceSource:
    """`shortened`: the config was given fewer layers on purpose, so the checkpoint may hold more."""

    def __init__(self, folder: Path, shapes: ModelShapes, *, shortened: bool = False) -> None:
        self._folder, self._shapes = folder, shapes
        self._apart = tuple(f"{name}." for name in (*shapes.mtp_layer_names, *shapes.family.other_modules))
        self._int4_group = int4_group(declared := declared_quantization(shapes))
        self._block = (128, 128) if self._int4_group else fp8_block(folder, declared)
        files = TensorFiles(folder, self._apart)  # SGLang loads GLM's MTP layer from outside the index
        self._files, self._read_stored, self._unread = files.tensors, files.read, files.unread
        self._unclaimed = dict.fromkeys(self._files)
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._find_stacked_experts()
        for template, shape in model_tensors(shapes):
            for expert in range(shapes.experts if EXPERT in template else 1):
                name = template.replace(EXPERT, str(expert))
                if name not in self._readers and not self._claim_int4(name, shape):
                    self._readers[name] = partial(self._decoded, self._claim(name, shape))
        self._others = [] if shortened else self._claim_others()
        self._readers |= {name: partial(self._decoded, name) for name in self._others}

    def read(self, name: str) -> Tensor:
        return require_finite(self._readers[name](), f"{self._folder}: {name}")

    def other_names(self) -> Iterable[str]:
        return self._others

    def require_described(self) -> None:
        """An export carries such a bias or norm along, but a model built from the config would lose it."""
        for name in self._others:
            if name.endswith((".weight", ".bias")) and not name.startswith(self._apart):
                raise self._undescribed(name)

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

    def _claim_int4(self, name: str, shape: tuple[int, ...]) -> bool:
        if not (self._int4_group and (packed := self._stored_name(f"{name}_packed"))):
            return False
        stored, (rows, columns) = packed.removesuffix("_packed"), shape
        codes, scales = self._files[packed], self._files.get(f"{stored}_scale")
        found = codes.dtype, codes.shape, scales and scales.shape
        if found != ("I32", (rows, columns / 8), (rows, columns / self._int4_group)):
            raise InputError(
                f"{self._folder}: {packed} and its scales are not INT4 of shape {shape} in groups of "
                f"{self._int4_group}. Use the config that belongs to these weights."
            )
        for suffix in ("packed", "scale", "shape"):
            self._unclaimed.pop(f"{stored}_{suffix}", None)
        self._readers[name] = lambda: decode_int4(*map(self._read_stored, (packed, f"{stored}_scale")))
        return True

    def _take(self, name: str) -> None:
        self._unclaimed.pop(name, None)
        tensor = self._files[name]
        if tensor.dtype != _FP8:
            return
        scales, needed = self._files.get(name + SCALE_SUFFIX), scales_shape(tensor.shape, self._block)
        if (
            scales is None
            or scales.shape != needed
            or len(needed) < 2
            or scales.dtype not in (*_FLOATS, "F8_E8M0")
        ):
            raise InputError(
                f"{self._folder}: {name} is FP8, but {name}{SCALE_SUFFIX} is missing or is not {needed} "
                f"floats, one for each block of {self._block}. Only DeepSeek-style block FP8 can be decoded."
            )
        self._unclaimed.pop(name + SCALE_SUFFIX, None)

    def _claim_others(self) -> list[str]:
        for name in [name for name in self._unclaimed if name.endswith("lm_head.weight")]:
            del self._unclaimed[name]  # still here only if it is tied to the embedding
            embedding = WeightNames(self._shapes).of(WeightId("embedding"))[0]
            if not self._read_stored(name).equal(self._readers[embedding]()):
                raise InputError(
                    f"{self._folder} has a head, {name}, that differs from its embedding, and config.json "
                    "ties the two. Set tie_word_embeddings to false."
                )
        others = [name for name in self._unclaimed if name.removesuffix(SCALE_SUFFIX) == name]
        # transformers saves shared experts of width 0 too.
        others = [name for name in others if 0 not in self._files[name].shape]
        for name in others:
            if len(self._files[name].shape) > 1 and not name.startswith(self._apart):
                raise self._undescribed(name)
            self._take(name)
        return others

    def _undescribed(self, name: str) -> InputError:
        return InputError(
            f"{self._folder} holds {name}, which config.json does not describe. Use the config that belongs "
            "to these weights."
        )

    def _find_stacked_experts(self) -> None:
        for forms in expert_stacks(self._shapes):
            present = [[stack for stack in form if self._stored_name(stack.name)] for form in forms]
            # Where one name may be stored either way round, fc1 and fc2 together tell which.
            for stack in max(present, key=self._fit, default=[]):
                self._split_stack(stack)

    def _fit(self, form: list[ExpertStack]) -> tuple[int, int]:
        return len(form), sum(
            self._files[str(self._stored_name(one.name))].shape == one.shape for one in form
        )

    def _split_stack(self, stack: ExpertStack) -> None:
        name, parts = stack.name, stack.parts
        experts, rows = parts[0].copies, parts[0].rows * len(parts)
        stacks = {"weight": self._claim(name, stack.shape)}
        if parts[0].bias:
            stacks["bias"] = self._claim(f"{name}_bias", (experts, rows))

        def read(stored: str, expert: int, part: int) -> Tensor:
            rows = stack.part_of(self._decoded(stored, expert), part)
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
        return decode_fp8(tensor, read(name + SCALE_SUFFIX), self._block)


def declared_quantization(shapes: ModelShapes) -> Any:
    return shapes.config.get("quantization_config") or shapes.text_config.get("quantization_config") or {}
