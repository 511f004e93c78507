"""A training checkpoint, saved under any parallel layout by `train`, Megatron-LM or Megatron-Bridge."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from megatron_nvfp4.checkpoints.digests import verify_digests
from megatron_nvfp4.checkpoints.distributed_files import DistributedFiles
from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.checkpoints.megatron_keys import Pieces, Place, language_prefix, sort_keys
from megatron_nvfp4.checkpoints.source import require_finite
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import EXPERT, ModelShapes, describe_model
from megatron_nvfp4.models.weight_names import Weight, WeightId, WeightNames
from megatron_nvfp4.packing.modelopt import model_tensors
from megatron_nvfp4.packing.rows import join_shards

_WRONG_CONFIG = "Use the config that belongs to these weights."
_ZERO_CENTERED = ("layernorm_zero_centered_gamma", "apply_layernorm_1p")
_INTERLEAVED = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


class MegatronSource:
    """`origin` holds Hugging Face weights, for an MTP layer or a tower that the checkpoint lacks."""

    def __init__(self, folder: Path, shapes: ModelShapes, origin: Path | None = None) -> None:
        self._folder, self._shapes, self._names = folder, shapes, WeightNames(shapes)
        verify_digests(folder)
        self._files = DistributedFiles(folder)
        self._zero_centered = self._read_settings()
        self._places = sort_keys(self._files.shapes, shapes)
        self._unclaimed = dict.fromkeys(self._places)
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._canonical = lru_cache(1)(self._read_canonical)  # gate and up are read one after the other
        self._add_weights(self._names, False)
        self._require_the_configs_model()
        described = set(self._readers)
        self._add_mtp_layers()
        self._add_the_rest(origin)
        self._others = [name for name in self._readers if name not in described]

    def read(self, name: str) -> Tensor:
        return require_finite(self._readers[name](), f"{self._folder}: {name}")

    def other_names(self) -> Iterable[str]:
        return self._others

    def omissions(self) -> Iterator[str]:
        remedy = "Give --config a folder with the Hugging Face weights, to take it from there."
        for layer in self._shapes.mtp_layer_names:
            if not self._has(layer):
                yield f"config.json declares the MTP layer {layer}, which {self._folder} lacks. {remedy}"
        if "vision_config" in self._shapes.config and not self._has(*self._towers()):
            yield f"config.json declares a vision tower, which the export lacks. {remedy}"
        for place in list(self._unclaimed)[:1]:
            yield f"{self._places[place][0][0]} is in no MTP layer of config.json, so it is left out."
        outside = ("optimizer", "chained_", "rng_", language_prefix(self._files.shapes), *self._towers())
        for key in [key for key in self._files.shapes if not key.startswith(outside)][:1]:
            yield f"{key} lies outside the language model, so what training did to it is left out."

    def _read_settings(self) -> bool:
        """Whether the norms are zero-centred. A checkpoint that does not say follows its family."""
        settings = self._files.settings()
        for name in filter(settings.get, _INTERLEAVED):
            raise InputError(
                f"{self._folder} was trained with {name}, and does not say in which order it stores gate and "
                "up. Convert it to Hugging Face's format with the framework that saved it, and export that."
            )
        said = [bool(settings[name]) for name in _ZERO_CENTERED if name in settings]
        return any(said) if said else bool(self._names[WeightId("final_norm")].zero_centered)

    def _add_weights(self, names: WeightNames, mtp: bool) -> None:
        for weight in names:
            for expert in range(self._shapes.experts) if weight.routed else [None]:
                places = (Place(mtp, weight.id.layer, path, expert) for path in weight.paths)
                if place := next(filter(self._places.__contains__, places), None):
                    self._check_shape(self._claim(place), weight)
                    read = partial(self._read_part, weight.id, names, place)
                    for part, name in enumerate(weight.parts):
                        self._readers[name.replace(EXPERT, str(expert))] = partial(read, part)

    def _require_the_configs_model(self) -> None:
        for template, _ in model_tensors(self._shapes):
            for expert in range(self._shapes.experts if EXPERT in template else 1):
                if (name := template.replace(EXPERT, str(expert))) not in self._readers:
                    raise InputError(f"{self._folder} has no tensor for {name}. {_WRONG_CONFIG}")
        for place in self._unclaimed:
            if not (place.mtp or place.path.startswith("mtp.")):
                key, index = self._places[place][0]
                raise InputError(
                    f"{self._folder} holds {key}{list(index) or ''}, which config.json does not describe. "
                    f"{_WRONG_CONFIG}"
                )

    def _add_mtp_layers(self) -> None:
        names, layers = WeightNames(self._shapes, mtp=True), self._shapes.mtp_layer_names
        if not (layers and any(place.mtp for place in self._places)):
            return
        self._add_weights(names, True)
        offset = self._names[WeightId("final_norm")].offset(self._zero_centered)
        for number, layer in enumerate(layers):
            if Place(False, None, f"mtp.layers.{number}.eh_proj.weight") not in self._places:
                continue
            for weight in names:
                first = next(iter(weight.parts)).replace(EXPERT, "0")
                if weight.id.layer == number and first not in self._readers:
                    raise InputError(f"{self._folder} has no tensor for {first}. {_WRONG_CONFIG}")
            for template, path in self._shapes.family.mtp_tensors.items():
                name = template.format(mtp=layer, last_mtp=layers[-1])
                if shared := self._names.at(None, path):  # checkpoints repeat the embedding and the head
                    self._readers[name] = self._readers[next(iter(shared[0].parts))]
                elif (place := Place(False, None, f"mtp.layers.{number}.{path}")) in self._places:
                    self._readers[name] = partial(self._read, self._claim(place), offset * ("norm" in path))

    def _add_the_rest(self, origin: Path | None) -> None:
        for key in self._files.shapes:
            if key.startswith(self._towers()):
                self._readers[key] = partial(self._read, [(key, ())], 0)
        lacking = [f"{layer}." for layer in self._shapes.mtp_layer_names if not self._has(layer)]
        if lacking and not self._has("mtp"):
            lacking.append("mtp.")
        if not self._has(*self._towers()):
            lacking += self._towers()
        if origin and lacking:
            source = HuggingFaceSource(origin, describe_model(origin))
            for name in source.other_names():
                if name.startswith(tuple(lacking)):
                    self._readers[name] = partial(source.read, name)

    def _towers(self) -> tuple[str, ...]:
        return tuple(f"{name}." for name in self._shapes.family.other_modules if name != "mtp")

    def _has(self, *modules: str) -> bool:
        prefixes = tuple(f"{module.rstrip('.')}." for module in modules)
        return any(name.startswith(prefixes) for name in self._readers)

    def _claim(self, place: Place) -> Pieces:
        self._unclaimed.pop(place, None)
        for key, _ in self._places[place]:
            self._files.require_whole(key)
        return self._places[place]

    def _check_shape(self, pieces: Pieces, weight: Weight) -> None:
        shapes = [self._files.shapes[key][len(index) :] for key, index in pieces]
        rows = sum(shape[0] for shape in shapes)
        stored = (min(rows, weight.shape[0]) if weight.padded else rows, *shapes[0][1:])
        if stored != weight.shape:
            raise InputError(
                f"{self._folder}: {pieces[0][0]} has shape {stored}, but config.json implies {weight.shape}. "
                f"{_WRONG_CONFIG}"
            )

    def _read_part(self, weight: WeightId, names: WeightNames, place: Place, part: int) -> Tensor:
        rows = [shape[0] for shape in names[weight].parts.values()]
        return self._canonical(weight, names, place).split(rows)[part].clone()

    def _read_canonical(self, weight: WeightId, names: WeightNames, place: Place) -> Tensor:
        named = names[weight]
        whole = self._read(self._places[place], named.offset(self._zero_centered))
        return join_shards([whole], None, named.order)[: named.shape[0]]

    def _read(self, pieces: Pieces, offset: int) -> Tensor:
        parts = [self._files.read(key, index) for key, index in pieces]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        return (whole.float() + offset).bfloat16() if offset else whole
