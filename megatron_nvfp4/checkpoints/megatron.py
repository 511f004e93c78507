"""A training checkpoint, saved under any parallel layout."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from megatron_nvfp4.checkpoints.digests import verify_digests
from megatron_nvfp4.checkpoints.distributed_files import DistributedFiles
from megatron_nvfp4.checkpoints.source import require_finite
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes
from megatron_nvfp4.models.weight_names import Weight, WeightNames
from megatron_nvfp4.packing.modelopt import model_tensors
from megatron_nvfp4.packing.rows import join_shards


class MegatronSource:
    def __init__(self, folder: Path, shapes: ModelShapes) -> None:
        self._folder, self._shapes = folder, shapes
        verify_digests(folder)
        self._files = DistributedFiles(folder)
        # For each Hugging Face tensor: its weight and expert, and the `key[index]` that holds them.
        self._places: dict[str, tuple[Weight, int, str, tuple[int, ...]]] = {}
        self._latest: dict[str, Tensor] = {}
        for weight in WeightNames(shapes):
            self._place(weight)
        for name, _ in model_tensors(shapes):
            if name.replace(EXPERT, "0") not in self._places:
                raise InputError(
                    f"{folder} has no tensor for {name}. Export a checkpoint that `train` wrote, "
                    "or convert this one to a Hugging Face checkpoint first."
                )

    def read(self, name: str) -> Tensor:
        if name not in self._latest:
            weight, expert, key, index = self._places[name]
            whole = join_shards([self._files.read(key, index)], None, weight.order)[: weight.shape[0]]
            parts = whole.split([shape[0] for shape in weight.parts.values()])
            names = (template.replace(EXPERT, str(expert)) for template in weight.parts)
            self._latest = dict(zip(names, parts, strict=True))
        return require_finite(self._latest[name], f"{self._folder}: {name}")

    def other_names(self) -> Iterable[str]:
        return ()

    def omissions(self) -> Iterable[str]:
        return ()

    def _find(self, weight: Weight) -> tuple[str, tuple[int, ...]] | None:
        """Megatron stacks the layers where they are all alike."""
        layer = weight.id.layer
        for path in (path.replace(".experts.", ".experts.experts.") for path in weight.paths):
            spellings: dict[str, tuple[int, ...]] = {path: ()}
            if layer is not None:
                spellings = {f"decoder.layers.{layer}.{path}": (), f"decoder.layers.{path}": (layer,)}
            for key in spellings.keys() & self._files.shapes.keys():
                return key, spellings[key]
        return None

    def _place(self, weight: Weight) -> None:
        if not (found := self._find(weight)):
            return
        key, index = found
        self._files.require_whole(key)
        experts, stored = (self._shapes.experts,) * weight.routed, self._files.shapes[key]
        height = max(stored[0], weight.shape[0]) if weight.padded else weight.shape[0]
        implied = (*(len(self._shapes.layer_names) for _ in index), *experts, height, *weight.shape[1:])
        if stored != implied:
            raise InputError(
                f"{self._folder}: {key} has shape {stored}, but config.json implies {implied}. "
                "Use the config that belongs to these weights."
            )
        for name in weight.parts:
            for expert in range(experts[0] if experts else 1):
                where = (*index, expert) if experts else index
                self._places[name.replace(EXPERT, str(expert))] = weight, expert, key, where
