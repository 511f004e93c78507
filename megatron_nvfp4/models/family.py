"""Model families are YAML tables of names and shapes, one file for each `model_type`."""

import ast
import os
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.settings import FirstVersion, Section, read_chain
from megatron_nvfp4.files.yaml import read_yaml
from megatron_nvfp4.recipe.layout import LEAF_MODULES

FAMILY_PATH_VARIABLE = "MEGATRON_NVFP4_FAMILIES"


def _as_formula(value: Any) -> Any:
    if not isinstance(value, str):
        return repr(value) if isinstance(value, int) else value
    try:
        ast.parse(value.strip(), mode="eval")
    except (SyntaxError, RecursionError, MemoryError):
        raise InputError(f"'{value}' is not a formula. Write one Python expression.") from None
    return value


Formula = Annotated[str, BeforeValidator(_as_formula)]


class LinearEntry(Section):
    shape: tuple[Formula, Formula]
    """Outputs, then inputs."""
    module: Literal[LEAF_MODULES] | None = None  # type: ignore[valid-type]
    """Left out: recipes never quantize it."""
    bias: Formula = "False"
    fused: str | None = None
    """Its name inside the engines, which join some linears and rename others."""
    megatron: str | None = None
    """Its path within a Megatron layer, where that is not the usual one for `module`."""


class Block(Section):
    """Parts that a layer has or lacks together. Their names start with `prefix`."""

    when: Formula = "True"
    prefix: str = ""
    linears: dict[str, LinearEntry] = Field(default={})
    tensors: dict[str, list[Formula]] = Field(default={})
    buffers: dict[str, list[Formula]] = Field(default={})


class StackedExperts(Section):
    """How a checkpoint stores all of a layer's experts in two tensors, where it does."""

    fc1: str
    fc2: str
    transposed: bool = False
    """Inputs before outputs."""
    interleaved: bool = False
    """Gate and up alternate, where usually all of gate comes first."""


class WeightEntry(Section):
    """One of Megatron's parameters. `RowOrder` explains pieces and groups."""

    tensors: list[str] = Field(default=[])
    """How its Hugging Face name ends."""
    megatron: list[str] = Field(default=[])
    """Its paths under Megatron's various layer specs."""
    pieces: list[Formula] = Field(default=[])
    """Left out: its Hugging Face tensors."""
    megatron_groups: Formula | None = None
    tensor_groups: list[Formula] = Field(default=[])
    zero_centered: Formula | None = None
    """For a norm that obeys Megatron's `layernorm_zero_centered_gamma`: do checkpoints store gain - 1?"""


class Training(Section):
    settings: dict[str, Formula] = Field(default={})
    """Fields of Megatron's `TransformerConfig`."""
    refused: dict[str, Formula] = Field(default={})
    """What a config may ask for that `train` would not reproduce."""
    embedding_multiplier: Formula = "1"
    residual_multiplier: Formula = "1"
    logit_divisor: Formula = "1"
    may_begin_stage: Formula = "True"
    """False for a `layer` that needs more from the layers before it than their output."""
    group_score_experts: Formula = "2"
    """How many of a group's best experts make its score, where a router chooses groups first."""
    normalizes_weights: Formula = "True"
    """Whether the weights of a token's experts are scaled to add up to one."""


class Family(Section):
    version: FirstVersion = 1
    extends: str | None = None
    config_section: str | None = None
    transformers_type: str | None = None
    """The `model_type` of transformers' language model, where it is not this file's name."""
    sizes: dict[str, Formula]
    root: str
    layer_name: str
    mtp_layer_name: str
    outside_layers: dict[str, Block]
    blocks: dict[str, Block]
    stacked_experts: list[StackedExperts] = Field(default=[])
    plain_stacks: dict[Literal["fc1", "fc2"], str] = Field(default={})
    """Where transformers reads experts only as stacks: their names in an export that packs nothing."""
    other_modules: list[str] = Field(default=[])
    """Name prefixes of what a checkpoint may hold besides the language model."""
    spellings: dict[str, str] = Field(default={})
    """Replacements that give the other names under which a tensor may be stored."""
    weights: dict[str, WeightEntry] = Field(default={})
    types: dict[str, Literal["float32", "bfloat16"]] = Field(default={})
    """By the end of their names, the tensors that engines hold in one type whatever a checkpoint has."""
    mtp_tensors: dict[str, str] = Field(default={})
    """What an MTP layer has besides a decoder layer's tensors, with Megatron's name for each."""
    engine_keys: dict[str, Formula] = Field(default={})
    """Keys that engines read and transformers does not write. An export adds those that its config lacks."""
    commands: list[Literal["train", "probe"]] = Field(default=[])
    """Which of the commands that run a model can run this one."""
    training: Training = Training()

    def type_of(self, name: str) -> str | None:
        return next((dtype for end, dtype in self.types.items() if name.endswith(f".{end}")), None)

    def spellings_of(self, name: str) -> list[str]:
        names = [name]
        for old, new in self.spellings.items():
            names += [known.replace(old, new, 1) for known in names if old in known]
        return names


def load_family(model_type: str) -> Family:
    files = _family_files()
    if model_type not in files or model_type.startswith("_"):
        raise InputError(
            f"The model family '{model_type}' is unknown, so its layers and shapes are too. "
            f"{suggest(model_type, known_families())} To add it, write {model_type}.yaml "
            f"(docs/families.md says how) and name its folder in {FAMILY_PATH_VARIABLE}."
        )
    chain = read_chain(files[model_type], _locate_parent)
    if "weights" not in chain[0].data:  # a file that extends nothing need not repeat the usual names
        usual = read_yaml(_shipped_files()["_decoder"])
        chain.insert(0, usual.without(*usual.data.keys() - {"weights", "spellings", "types"}))
    return validate(reduce(Document.merged, chain), Family)


def known_families() -> list[str]:
    return sorted(name for name in _family_files() if not name.startswith("_"))


def require_command(command: str, model_type: str, family: Family) -> None:
    if command not in family.commands:
        able = [name for name in known_families() if command in load_family(name).commands]
        other = " Use your own Megatron script through `run` for it." * (command == "train")
        raise InputError(f"`{command}` cannot run {model_type} models, only {', '.join(able)}.{other}")


def _files_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in folder.iterdir() if path.suffix.lower() in (".yaml", ".yml")}


def _shipped_files() -> dict[str, Path]:
    return _files_in(Path(__file__).parent / "families")


def _family_files() -> dict[str, Path]:
    files = _shipped_files()
    for folder in filter(None, reversed(os.environ.get(FAMILY_PATH_VARIABLE, "").split(os.pathsep))):
        if not Path(folder).is_dir():
            raise InputError(f"{FAMILY_PATH_VARIABLE} names '{folder}', which is no folder. Correct it.")
        files |= _files_in(Path(folder))
    return files


def _locate_parent(name: str, folder: Path) -> Path:
    # Shipped first, so that a user's file can extend the shipped family that it replaces.
    files = _files_in(folder) | _shipped_files()
    if name not in files:
        raise InputError(f"no family is named '{name}'. {suggest(name, sorted(files))}")
    return files[name]
