"""Sorts the keys of a Megatron checkpoint by layer, parameter and expert, however it was saved."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from megatron_nvfp4.models.shapes import ModelShapes

_EMBEDDING = "embedding.word_embeddings.weight"
_LANGUAGE_MODEL = ("embedding.", "decoder.", "output_layer.", "mtp.")
# Some parameters are saved in pieces, under these endings and in this order.
_PIECES = ("_w", "_v", ".query", ".key", ".value", ".z", ".x", ".B", ".C", ".dt", ".beta", ".alpha")
_DECODER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")
_MTP = re.compile(r"mtp\.layers\.(\d+)\.(?:transformer_layer|mtp_model_layer)\.(?:layers\.(\d+)\.)?(.+)")
_EXPERTS = re.compile(r"experts\.experts\.(?:(\d+)\.)?")


class Place(NamedTuple):
    """In Hugging Face's layer numbers. `path` is within the layer, or else within the language model."""

    mtp: bool
    layer: int | None
    path: str
    expert: int | None = None


# A key, and the index of a layer or an expert within its tensor. Several are a parameter's rows in order.
type Pieces = list[tuple[str, tuple[int, ...]]]


def language_prefix(keys: Mapping[str, tuple[int, ...]]) -> str:
    """A multimodal model saves its language model under a name."""
    found = (key for key in keys if key.endswith(_EMBEDDING) and "optimizer" not in key)
    return min(found, key=len, default="").removesuffix(_EMBEDDING)


def sort_keys(keys: Mapping[str, tuple[int, ...]], shapes: ModelShapes) -> dict[Place, Pieces]:
    """`keys` gives each tensor's shape. Only the language model's are kept."""
    prefix = language_prefix(keys)
    own = {key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}
    numbers = {int(found[1]) for key in own if (found := _DECODER.fullmatch(key)) and found[1]}
    # `HybridModel` may give a layer's attention and its MLP a number each.
    paired = len(numbers) == 2 * len(shapes.layer_names) and not any(
        key.startswith("decoder.layers.0.mlp.") for key in own
    )
    places: dict[Place, Pieces] = defaultdict(list)
    for name in sorted(own, key=_piece_number):
        if not name.startswith(_LANGUAGE_MODEL) or "_extra_state" in name:
            continue
        key, number = own[name], _piece_number(name)
        name = name if number < 0 else name.removesuffix(_PIECES[number])
        for place, index in _layers(name, keys[key], paired, shapes):
            if not (experts := _EXPERTS.search(place.path)):
                places[place].append((key, index))
                continue
            place = place._replace(path=_EXPERTS.sub("experts.", place.path))
            for expert in [int(experts[1])] if experts[1] else range(keys[key][len(index)]):
                places[place._replace(expert=expert)].append((key, index if experts[1] else (*index, expert)))
    return dict(places)


def _piece_number(key: str) -> int:
    pieces = (number for number, end in enumerate(_PIECES) if key.endswith((f"weight{end}", f"bias{end}")))
    return next(pieces, -1)


def _layers(
    name: str, shape: tuple[int, ...], paired: bool, shapes: ModelShapes
) -> list[tuple[Place, tuple[int, ...]]]:
    if found := _MTP.fullmatch(name):
        # Nemotron-H counts each mixer within its one MTP layer.
        inner = found[2] and not paired and len(shapes.mtp_layer_names) > 1
        return [(Place(True, int(found[2] if inner else found[1]), found[3]), ())]
    if not (found := _DECODER.fullmatch(name)):
        return [(Place(False, None, name), ())]
    if found[1]:
        return [(Place(False, int(found[1]) // (1 + paired), found[2]), ())]
    return [(Place(False, layer, found[2]), (layer,)) for layer in range(shape[0])]  # alike, and so stacked
