"""Every tensor of a model by its Hugging Face name, worked out from config.json alone."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.config_file import read_model_config
from megatron_nvfp4.models.family import Block, Family, load_family
from megatron_nvfp4.models.formulas import Formulas
from megatron_nvfp4.recipe import ModelLayout, Site

MAX_LAYERS = 1024
EXPERT = "{expert}"
MEGATRON_PATHS = {
    "attention.qkv": "self_attention.linear_qkv",
    "attention.proj": "self_attention.linear_proj",
    "dense_mlp.fc1": "mlp.linear_fc1",
    "dense_mlp.fc2": "mlp.linear_fc2",
    "shared_experts.fc1": "mlp.shared_experts.linear_fc1",
    "shared_experts.fc2": "mlp.shared_experts.linear_fc2",
    "routed_experts.fc1": "mlp.experts.linear_fc1",
    "routed_experts.fc2": "mlp.experts.linear_fc2",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Linear:
    """A module with a `weight` of [rows, columns]; for routed experts, one such module for each expert."""

    name: str
    """As in a checkpoint with a module for each expert, with `{expert}` standing for the number."""
    engine_name: str
    """The module that holds it in SGLang and vLLM, where q, k and v are one, as are a layer's experts."""
    megatron_path: str | None
    """Within a Megatron layer. None for routers and the head, which TransformerEngine does not compute."""
    rows: int
    columns: int
    bias: bool
    copies: int
    module: str | None
    layer: int | None = None
    mtp: bool = False

    @property
    def site(self) -> Site | None:
        """None for what recipes never quantize."""
        return None if self.module is None or self.layer is None else Site(self.layer, self.module, self.mtp)

    @property
    def routed(self) -> bool:
        return EXPERT in self.name

    @property
    def weights(self) -> int:
        return self.copies * self.rows * self.columns

    @property
    def parameters(self) -> int:
        return self.weights + self.bias * self.copies * self.rows

    def name_of(self, expert: int) -> str:
        return self.name.replace(EXPERT, str(expert))


@dataclass(frozen=True, kw_only=True)
class Tensor:
    """Anything but a linear: embeddings, norms, convolutions."""

    name: str
    shape: tuple[int, ...]
    buffer: bool
    layer: int | None = None
    mtp: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelShapes:
    model_type: str
    config: dict[str, Any]
    text_config: dict[str, Any]
    """The language model's keys. A multimodal wrapper's own, such as tie_word_embeddings, fill in."""
    family: Family
    experts: int
    layer_names: tuple[str, ...]
    mtp_layer_names: tuple[str, ...]
    linears: tuple[Linear, ...]
    """In the family's order, so gate comes before up. An MTP layer lists only what a decoder layer has."""
    tensors: tuple[Tensor, ...]

    @cached_property
    def layout(self) -> ModelLayout:
        layers: list[set[str]] = [set() for _ in self.layer_names]
        mtp_layers: list[set[str]] = [set() for _ in self.mtp_layer_names]
        for linear in self.linears:
            if site := linear.site:
                (mtp_layers if site.mtp else layers)[site.layer].add(site.module)
        return ModelLayout(tuple(map(frozenset, layers)), tuple(map(frozenset, mtp_layers)))

    def formulas(self, **changes: Any) -> Formulas:
        return Formulas(self.family.sizes, self.text_config | changes, "The model's config")

    @property
    def parameters(self) -> int:
        """Of the language model, without MTP layers."""
        others = [tensor for tensor in self.tensors if not (tensor.mtp or tensor.buffer)]
        in_linears = sum(linear.parameters for linear in self.linears if not linear.mtp)
        return in_linears + sum(math.prod(tensor.shape) for tensor in others)


type ModelSource = str | os.PathLike[str] | dict[str, Any] | ModelShapes


def describe_model(model: ModelSource) -> ModelShapes:
    """From a Hugging Face id, a folder, a config.json or its content."""
    if isinstance(model, ModelShapes):
        return model
    config = model if isinstance(model, dict) else read_model_config(model)
    source = "The model's config" if isinstance(model, dict) else os.fspath(model)
    if not isinstance(config.get("model_type"), str):
        raise InputError(f"{source} has no 'model_type'. Give the model's Hugging Face config.json.")
    model_type = config["model_type"].strip().lower()
    family = load_family(model_type)
    section = config.get(family.config_section) if family.config_section else {}
    if not isinstance(section, dict):
        raise InputError(f"{source} has no '{family.config_section}'. Use the model's whole config.json.")
    # The head belongs to the whole model, whatever its language model's config defaults to.
    text_config = config | section | {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}
    formulas = Formulas(family.sizes, text_config, source)

    layers, mtp_layers = formulas.count("layers"), formulas.count("mtp_layers", least=0)
    if layers + mtp_layers > MAX_LAYERS:
        raise InputError(f"{source} has {layers + mtp_layers:,} layers; the limit is {MAX_LAYERS:,}.")
    names = [
        _fill(family.mtp_layer_name if layer >= layers else family.layer_name, family.root, layer, layers)
        for layer in range(layers + mtp_layers)
    ]
    linears, tensors = _list_parts(family, formulas, names, layers)
    return ModelShapes(
        model_type=model_type,
        config=config,
        text_config=text_config,
        family=family,
        experts=formulas.count("experts", least=0),
        layer_names=tuple(names[:layers]),
        mtp_layer_names=tuple(names[layers:]),
        linears=tuple(linears),
        tensors=tuple(tensors),
    )


def _fill(template: str, root: str, layer: int = 0, layers: int = 0) -> str:
    named = template.replace("{root}", root)
    return named.replace("{layer}", str(layer)).replace("{mtp_layer}", str(layer - layers))


def _list_parts(
    family: Family, formulas: Formulas, layer_names: list[str], layers: int
) -> tuple[list[Linear], list[Tensor]]:
    linears: list[Linear] = []
    tensors: list[Tensor] = []
    for block in family.outside_layers.values():
        if formulas.value(block.when):
            block_linears, block_tensors = _measure(block, family.root, formulas)
            linears += block_linears
            tensors += block_tensors
    measured = {}
    for layer, name in enumerate(layer_names):
        mtp = layer >= layers
        for key, block in family.blocks.items():
            if not formulas.value(block.when, layer=layer, mtp=mtp):
                continue
            if key not in measured:
                measured[key] = _measure(block, family.root, formulas)
            block_linears, block_tensors = measured[key]
            linears += [
                replace(
                    linear,
                    name=f"{name}.{linear.name}",
                    engine_name=f"{name}.{linear.engine_name}",
                    layer=layer - layers * mtp,
                    mtp=mtp,
                )
                for linear in block_linears
            ]
            tensors += [
                replace(tensor, name=f"{name}.{tensor.name}", layer=layer - layers * mtp, mtp=mtp)
                for tensor in block_tensors
            ]
    return linears, tensors


def _measure(block: Block, root: str, formulas: Formulas) -> tuple[list[Linear], list[Tensor]]:
    def full(name: str) -> str:
        return _fill(f"{block.prefix}.{name}".lstrip("."), root)

    linears = []
    for name, entry in block.linears.items():
        routed = EXPERT in name
        fused = full(entry.fused or name.partition(f".{EXPERT}")[0])
        linears.append(
            Linear(
                name=full(name),
                engine_name=fused,
                megatron_path=entry.megatron or MEGATRON_PATHS.get(str(entry.module)),
                rows=formulas.count(entry.shape[0]),
                columns=formulas.count(entry.shape[1]),
                bias=bool(formulas.value(entry.bias)),
                copies=formulas.count("experts") if routed else 1,
                module=entry.module,
            )
        )
    tensors = [
        Tensor(name=full(name), shape=tuple(map(formulas.count, shape)), buffer=buffer)
        for buffer, entries in ((False, block.tensors), (True, block.buffers))
        for name, shape in entries.items()
    ]
    return linears, tensors
