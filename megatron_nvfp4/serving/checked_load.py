"""Loads tensors by name, from a checkpoint or through an engine's own routes, and says what was wrong.

Engines skip names that they do not know and convert types without a word. A BF16 matrix that the recipe
quantizes is packed on its way in.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megatron_nvfp4.checkpoints.block_fp8 import Fp8Stream
from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.packing.modelopt import ScaleGroup, scale_groups
from megatron_nvfp4.packing.stream_packer import StreamPacker
from megatron_nvfp4.packing.tensor_names import NamedTensor, TensorNames
from megatron_nvfp4.serving.joined_parts import JoinedParts
from megatron_nvfp4.serving.parameter_map import ParameterMap, ParameterSlice
from megatron_nvfp4.serving.served_model import ServedModel
from megatron_nvfp4.transfer.digest import Digests
from megatron_nvfp4.transfer.message import RegionUpdate
from megatron_nvfp4.transfer.regions import Region, as_bytes, type_name


class CheckedLoad:
    def __init__(self, parameter_map: ParameterMap, served: ServedModel) -> None:
        self._parameter_map, self._served = parameter_map, served
        self._names = TensorNames(served.shapes, parameter_map.wholes)
        self._packer = StreamPacker(_batched(served), parameter_map.device, self._write_packed)
        self._fp8 = served.fp8_block and Fp8Stream(served.fp8_block, parameter_map.device)
        self._joined = JoinedParts(parameter_map)
        self._needed = dict.fromkeys(
            (held.region.name, expert)
            for held in parameter_map.all
            for expert in range(held.region.start[0], held.region.stop[0])
            if not held.region.name.endswith(".input_scale")  # nothing here reads it
        )
        self._missing = dict(self._needed)
        self._errors: list[str] = []
        self._expected: dict[ParameterSlice, int] | None = {}

    @property
    def is_whole(self) -> bool:
        return not self._missing

    def sift(
        self, weights: Iterable[tuple[str, Tensor]], is_list: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Writes the plugin's own parameters, and hands the other tensors on to the engine's loader.

        A list's tensors all last through the call. An iterator may overwrite each with the next.
        """
        for name, tensor in self._fp8.decode(weights) if self._fp8 else weights:
            if not tensor.numel():  # transformers saves shared experts of width 0 too
                continue
            parts = self._names.read(name, tensor)
            if not parts and (self._served.is_outside(name) or name == "lm_head.weight"):
                yield name, tensor
            elif not parts or parts[0].expert >= self._parameter_map.wholes[parts[0].template].stop[0]:
                self._errors.append(f"the served model has no tensor {name} of shape {tuple(tensor.shape)}")
            else:
                for part in parts:
                    if self._take(part, is_list):
                        yield from self._joined.add(part.name, part.tensor)
        self._packer.flush()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Engines report an exception and go on, although a tensor may then count without being held."""
        try:
            yield
        except Exception as error:
            self._errors.append(f"a load failed with {type(error).__name__}")
            raise

    def finish(self) -> list[str]:
        """What was wrong since the last call. A load that never began lacks nothing."""
        problems = self._errors + (self._fp8.finish() if self._fp8 else [])
        problems += [
            f"{name} came without {other}, with which it shares a scale"
            for name, other in self._packer.unpaired()
        ]
        if len(self._missing) < len(self._needed):
            problems += [f"{name.replace(EXPERT, str(expert))} is missing" for name, expert in self._missing]
        problems += self._joined.finish()
        self._packer.clear()
        self._missing, self._errors = dict(self._needed), []
        return problems

    def rearranged(self) -> list[str]:
        """After the first load: the tensors that the engine's loader put elsewhere than updates would."""
        expected, self._expected = self._expected or {}, None
        found = self._parameter_map.digests(list(expected))
        return [
            held.region.name for held, digest in zip(expected, found, strict=True) if digest != expected[held]
        ]

    def _take(self, weight: NamedTensor, lasts: bool) -> bool:
        """Whether the engine's loader needs it too."""
        template, expert, tensor = weight
        if tensor.dtype != torch.bfloat16 or template not in self._packer.groups:
            return self._store(weight, self._parameter_map.wholes[template].along(0, expert, expert + 1))
        if tensor.shape != self._packer.groups[template].shapes[template]:
            self._errors.append(f"{weight.name} came in the wrong shape, {tuple(tensor.shape)}")
        elif (template, expert) in self._needed:
            self._packer.add(weight, lasts_until_flush=lasts)
        return False

    def _store(self, weight: NamedTensor, region: Region) -> bool:
        slices, stored = self._parameter_map.by_name[region.name], getattr(torch, region.dtype)
        tensor, is_ours = weight.tensor, bool(slices) and all(held.ours for held in slices)
        # Frameworks send in BF16 what a family stores in float32, such as a router's bias.
        widens = tensor.dtype == torch.bfloat16 and stored == torch.float32 and not is_ours
        if not widens and tensor.dtype not in (stored, *(held.tensor.dtype for held in slices)):
            found = type_name(tensor.dtype)
            self._errors.append(f"{weight.name} came as {found}, and is served as {region.dtype}")
            return False
        data = as_bytes(tensor.detach().to(stored).contiguous()[None])
        if data.shape != region.shape:
            self._errors.append(f"{weight.name} came in the wrong shape, {tuple(tensor.shape)}")
            return False
        self._missing.pop((region.name, weight.expert), None)
        for held in slices:
            if held.ours:
                held.write(RegionUpdate(region, data))
            elif self._expected is not None:
                digests = Digests(1, data.device)
                digests.add(0, data[held.region.within(region)], held.region.start)
                self._expected[held] = digests.read()[0]
        return not is_ours

    def _write_packed(self, weight: str, first_expert: int, fields: dict[str, Tensor]) -> None:
        for name, stack in fields.items():
            region = self._parameter_map.wholes[name].along(0, first_expert, first_expert + len(stack))
            self._parameter_map.write(RegionUpdate(region, as_bytes(stack)))
            for expert in range(first_expert, first_expert + len(stack)):
                self._missing.pop((name, expert), None)


def _batched(served: ServedModel) -> list[ScaleGroup]:
    """Experts in BF16 too, since writing thousands of them one by one is slow."""
    return scale_groups(served.plan, served.shapes) + [
        ScaleGroup(None, {f"{linear.name}.weight": (linear.rows, linear.columns)})
        for linear in served.shapes.linears
        if linear.routed and not linear.mtp and served.numerics(linear).weights is None
    ]
