"""A training checkpoint, saved under any parallel layout."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from megatron_nvfp4.checkpoints.distributed_files import DistributedFiles
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import EXPERT, MEGATRON_PATHS, ModelShapes
from megatron_nvfp4.models.weight_names import MEGATRON_ROLES, WeightId, WeightNames
from megatron_nvfp4.packing.modelopt import model_tensors

_ROLES = MEGATRON_ROLES | {
    f"{path.replace('.experts.', '.experts.experts.')}.weight": role for role, path in MEGATRON_PATHS.items()
}


@dataclass(frozen=True)
class _Place:
    """A Hugging Face tensor is one `part` of the rows of `key[index]`, in each of `groups` runs."""

    key: str
    index: tuple[int, ...]
    rows: tuple[int, ...]
    part: int
    groups: int


class MegatronSource:
    def __init__(self, folder: Path, shapes: ModelShapes) -> None:
        self._folder, self._shapes = folder, shapes
        self._files = DistributedFiles(folder)
        self._places: dict[str, _Place] = {}
        self._latest: tuple[object, Tensor] | None = None
        needed, names = dict(model_tensors(shapes)), WeightNames(shapes)
        for layer in (None, *range(len(shapes.layer_names))):
            for path, role in _ROLES.items():
                parts = {name: needed[name] for name in names.of(WeightId(role, layer)) if name in needed}
                if parts and (found := self._find(path, layer)):
                    self._place(*found, role, parts)
                    needed = {name: shape for name, shape in needed.items() if name not in parts}
        if needed:
            raise InputError(
                f"{folder} has no tensor for {next(iter(needed))}. Export a checkpoint that `train` wrote, "
                "or convert this one to a Hugging Face checkpoint first."
            )

    def read(self, name: str) -> Tensor:
        place = self._places[name]
        if self._latest is None or self._latest[0] != (place.key, place.index):
            self._latest = (place.key, place.index), self._files.read(place.key, place.index)
        whole = self._latest[1][: sum(place.rows)]  # without the vocabulary's padding
        if len(place.rows) == 1:
            return whole
        runs = whole.unflatten(0, (place.groups, -1)).split([rows // place.groups for rows in place.rows], 1)
        return runs[place.part].clone(memory_format=torch.contiguous_format).flatten(0, 1)

    def other_names(self) -> Iterable[str]:
        return ()

    def _find(self, path: str, layer: int | None) -> tuple[str, tuple[int, ...]] | None:
        """Megatron stacks the layers where they are all alike."""
        spellings: dict[str, tuple[int, ...]] = {path: ()}
        if layer is not None:
            spellings = {f"decoder.layers.{layer}.{path}": (), f"decoder.layers.{path}": (layer,)}
        return next((found for found in spellings.items() if found[0] in self._files.shapes), None)

    def _place(self, key: str, index: tuple[int, ...], role: str, parts: dict[str, tuple[int, ...]]) -> None:
        self._files.require_whole(key)
        first, config = next(iter(parts)), self._shapes.config
        rows = tuple(shape[0] for shape in parts.values())
        experts = (self._shapes.experts,) if EXPERT in first else ()
        stored = self._files.shapes[key]
        height = max(stored[0], sum(rows)) if role in ("embedding", "head") else sum(rows)
        implied = (*(len(self._shapes.layer_names) for _ in index), *experts, height, *parts[first][1:])
        if stored != implied:
            raise InputError(
                f"{self._folder}: {key} has shape {stored}, but config.json implies {implied}. "
                "Use the config that belongs to these weights."
            )
        groups = 1
        if role.startswith("attention.qkv"):
            groups = config.get("num_key_value_heads") or config["num_attention_heads"]
        for part, name in enumerate(parts):
            for expert in range(experts[0] if experts else 1):
                where = (*index, expert) if experts else index
                self._places[name.replace(EXPERT, str(expert))] = _Place(key, where, rows, part, groups)
