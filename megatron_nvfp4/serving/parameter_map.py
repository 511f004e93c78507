"""Which region of which of the checkpoint's tensors lies where in this rank's parameters."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.models.shapes import Linear
from megatron_nvfp4.packing.modelopt import field_name, stored_fields
from megatron_nvfp4.packing.modules import EXPERT_STACKS
from megatron_nvfp4.serving.served_model import ServedModel, engine_key
from megatron_nvfp4.transfer.delta import apply_changes
from megatron_nvfp4.transfer.digest import Digests
from megatron_nvfp4.transfer.manifest import whole_tensors
from megatron_nvfp4.transfer.message import RegionUpdate
from megatron_nvfp4.transfer.regions import Region, as_bytes, copy_bytes

# This rank's place among the ranks that share a module, and their number.
type Place = Callable[[nn.Module], tuple[int, int]]


@dataclass(eq=False)
class ParameterSlice:
    region: Region
    module: nn.Module
    attribute: str
    first_row: int
    stacked: bool
    ours: bool
    """Only the plugin writes it. The engine's own loader knows nothing of it."""
    _view: tuple[int, Tensor | None] = (0, None)

    @property
    def tensor(self) -> Tensor:
        """Looked up afresh, since an engine may replace a parameter."""
        data = getattr(self.module, self.attribute).data
        return (data if self.stacked else data[None]).narrow(1, self.first_row, self.region.shape[1])

    @property
    def _in_place(self) -> Tensor | None:
        """Its bytes in the parameter's own memory, if the types agree. Remembered, to keep pauses short."""
        parameter = getattr(self.module, self.attribute)
        if self._view[0] != parameter.data_ptr():
            same = parameter.dtype == getattr(torch, self.region.dtype)
            self._view = parameter.data_ptr(), as_bytes(self.tensor) if same else None
        return self._view[1]

    def read(self) -> Tensor:
        """The bytes as a checkpoint has them. Engines keep some routers in float32."""
        data = self._in_place
        return as_bytes(self.tensor.to(getattr(torch, self.region.dtype))) if data is None else data

    def write(self, item: RegionUpdate) -> None:
        shared = item.region.overlap(self.region)
        if shared is None:
            return
        data = self.read()
        if isinstance(item.content, Tensor):
            copy_bytes(data[shared.within(self.region)], item.content[shared.within(item.region)])
        else:
            apply_changes(item.content, item.region, data, self.region)
        if self._in_place is None:
            self.tensor.copy_(data.view(getattr(torch, self.region.dtype)).view_as(self.tensor))


class ParameterMap:
    def __init__(self, model: nn.Module, served: ServedModel, place: Place) -> None:
        self.wholes = whole_tensors(served.plan, served.shapes)
        self.config = served.shapes.config
        self.device = next(model.parameters()).device
        self.problems: list[str] = []
        """Why an update would not make this model the trainer's."""
        self.misfits: list[str] = []
        """Where the engine built another model than the checkpoint's, so that nothing may be served."""
        self.by_name: dict[str, list[ParameterSlice]] = defaultdict(list)
        self._place, self._pieces = place, served.pieces
        self._modules = {engine_key(f"{path}."): module for path, module in model.named_modules()}
        for path, names, stacked, ours in _parameters(served, self._modules):
            self._add(path, [self.wholes[name] for name in names], stacked, ours)
        self._add_untied_head(served)
        for linears in served.modules.values():
            self._compare(linears[0])
        self.all = [held for slices in self.by_name.values() for held in slices]
        self.regions = [held.region for held in self.all]
        covered = {getattr(held.module, held.attribute).data_ptr() for held in self.all}
        self.problems += [
            f"its parameter {path} is in no checkpoint of this family"
            for path, parameter in model.named_parameters()
            if parameter.data_ptr() not in covered and parameter.numel() and not served.is_outside(path)
        ]

    def require_known(self, region: Region) -> None:
        whole = self.wholes.get(region.name)
        if whole is None:
            raise RunError(f"The served model has no tensor {region.name}.")
        if region.dtype != whole.dtype:
            raise RunError(f"{region.name} came as {region.dtype}, and is served as {whole.dtype}.")
        if region.overlap(whole) != region:
            raise RunError(f"{region.name} came with more experts, rows or columns than are served.")

    def write(self, item: RegionUpdate) -> None:
        for held in self.by_name[item.region.name]:
            held.write(item)

    def digests(self, slices: Sequence[ParameterSlice] | None = None) -> list[int]:
        slices = self.all if slices is None else slices
        digests = Digests(len(slices), self.device)
        digests.add_all((place, held.read(), held.region.start) for place, held in enumerate(slices))
        return digests.read()

    def _add(self, path: str, wholes: list[Region], stacked: bool, ours: bool) -> None:
        owner, _, attribute = path.rpartition(".")
        module = self._modules.get(engine_key(f"{owner}."))
        parameter = getattr(module, attribute, None)
        if module is None or not isinstance(parameter, Tensor):
            self.problems.append(f"it has no parameter {path}")
            return
        regions = self._share(module, parameter if stacked else parameter[None], wholes, stacked)
        if regions is None:
            self.misfits.append(
                f"its {path} has the shape {tuple(parameter.shape)}, which is no GPU's share of the "
                f"checkpoint's {' and '.join(whole.name for whole in wholes)}"
            )
        first_row = 0
        for region in regions or ():
            if region.nbytes:
                self.by_name[region.name].append(
                    ParameterSlice(region, module, attribute, first_row, stacked, ours)
                )
            first_row += region.shape[1]

    def _share(
        self, module: nn.Module, stack: Tensor, wholes: list[Region], stacked: bool
    ) -> list[Region] | None:
        """What this rank holds of `wholes`. None if the ranks' parameters cannot add up to them."""
        (rank, ranks), (experts, rows) = self._place(module), stack.shape[:2]
        width = stack[0, 0].numel() * getattr(torch, wholes[0].dtype).itemsize
        all_experts, _, whole_width = wholes[0].shape
        if whole_width not in (width, width * ranks) or (stacked and experts * ranks != all_experts):
            return None
        if stacked:
            wholes = [whole.along(0, rank * experts, (rank + 1) * experts) for whole in wholes]
        if width < whole_width:
            wholes = [whole.along(2, rank * width, (rank + 1) * width) for whole in wholes]
        return _rows_held(module, wholes, self._pieces.get(wholes[0].name, ()), rows, rank, ranks)

    def _compare(self, linear: Linear) -> None:
        """What a parameter's shape does not show: half of a matrix that is twice too wide looks whole."""
        name = linear.engine_name
        module = self._modules.get(engine_key(f"{name}."))
        if linear.routed:
            if module is None:
                self.misfits.append(f"it has no experts in layer {linear.layer}")
        elif (columns := getattr(module, "input_size", None)) is not None:
            if columns != linear.columns:
                self.misfits.append(f"its {name} has {columns} inputs, and the checkpoint's {linear.columns}")
            if (getattr(module, "bias", None) is not None) != linear.bias:
                self.misfits.append(f"its {name} has {'no' if linear.bias else 'a'} bias")

    def _add_untied_head(self, served: ServedModel) -> None:
        """Some engines give a family a head of its own although the config ties it to the embedding."""
        head = self._modules.get("lm_head.")
        embedding = next((name for name in self.wholes if name.endswith(".embed_tokens.weight")), "")
        if head is not None and "lm_head" not in served.modules and self.by_name.get(embedding):
            held = self.by_name[embedding][0]
            if head.get_parameter("weight").data_ptr() != held.tensor.data_ptr():
                self._add("lm_head.weight", [self.wholes[embedding]], False, True)


def _linears_by_module(served: ServedModel, built: Container[str]) -> Iterable[list[Linear]]:
    """An engine may hold two of the indexer's linears as one, depending on its device and its settings."""
    modules = dict(served.modules)
    for key in served.modules:
        if key.endswith(".indexer.wk") and f"{key}_weights_proj." in built:
            parts = modules[key] + modules.pop(f"{key.removesuffix('wk')}weights_proj")
            modules[key] = [replace(one, engine_name=f"{parts[0].engine_name}_weights_proj") for one in parts]
    return modules.values()


def _parameters(served: ServedModel, built: Container[str]) -> Iterator[tuple[str, list[str], bool, bool]]:
    """An engine's parameter, the tensors that it joins, whether it stacks experts, and whether it is ours."""
    for linears in _linears_by_module(served, built):
        routed = linears[0].routed
        for module, prefix in EXPERT_STACKS.items() if routed else [(None, "")]:
            parts = [linear for linear in linears if module in (None, linear.module)]
            fmt, path = served.numerics(parts[0]).weights, f"{parts[0].engine_name}.{prefix}"
            for field in stored_fields((parts[0].rows, parts[0].columns), fmt):
                names = [field_name(f"{part.name}.weight", field) for part in parts]
                yield path + field, names, routed, routed or fmt is not None
            if parts[0].bias:
                yield f"{path}bias", [f"{part.name}.bias" for part in parts], routed, False
    yield from (
        (tensor.name, [tensor.name], False, False) for tensor in served.shapes.tensors if not tensor.mtp
    )


def _rows_held(
    module: Any, wholes: list[Region], pieces: Sequence[int], rows: int, rank: int, ranks: int
) -> list[Region] | None:
    """In the parameter's order. The digest of the first load shows whether the engine splits them so."""
    if shard := getattr(module, "shard_indices", None):
        first, last = shard.org_vocab_start_index, shard.org_vocab_end_index
        return [wholes[0].along(1, first, last)] if last <= wholes[0].shape[1] else None
    if rows == sum(whole.shape[1] for whole in wholes):
        return wholes
    sizes = [piece // ranks for piece in pieces] or [rows]
    sizes = sizes if len(wholes) == 1 else list(getattr(module, "output_partition_sizes", ()))
    held = []
    for whole in wholes:
        start = 0
        while sizes and start < whole.shape[1]:
            size = sizes.pop(0)
            # With more ranks than key heads, neighbours hold the same head.
            copies = max(size * ranks // whole.shape[1], 1)
            first = start + rank // copies * size
            held.append(whole.along(1, first, first + size))
            start += size * ranks // copies
            if ranks % copies:
                return None
        if start != whole.shape[1]:
            return None
    return held if sum(region.shape[1] for region in held) == rows else None
