"""The variables and flags that one process starts with."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.recipe import Recipe, load_recipe
from megatron_nvfp4.recipe.loading import recipe_from_yaml

# The variables that can change a number. The rest of a user's environment is never interpreted.
RELEVANT_VARIABLE = re.compile(
    r"(NVTE_(NVFP4_|BACKWARD_|USE_FAST_)|FLASHINFER_(NVFP4|DISABLE_FP4)|TRTLLM_DISABLE_FP4"
    r"|SGLANG_\w{0,60}FP4_|MEGATRON_NVFP4_(RECIPE|ENGINE|BITWISE|BACKEND|ROLLOUT)\b)\w*"
)
# The flags and overrides that can.
AUDITED_FLAG = re.compile(
    r"(?<![\w-])--(sglang-)?((bf|fp)16|fp[48][-_]|nvfp4|recipe|first.last|num.layers|te.precision|quantization"
    r"|kv.cache.dtype|moe.(runner.|a2a.)?backend|[te]p\b|(tensor|expert|pipeline)[\w-]*parallel|dtype|config\b"
    r"|enable.expert.parallel|moe.grouped.gemm|custom.megatron.init"
    r"|\w+.shared.experts.fusion|rollout.num.gpus.per)|(?<![\w.+])\+*(policy|actor_rollout_ref)\.[\w.]+="
)
OTHER_ENGINE = re.compile(
    r"(.*/)?(trtllm-serve|(tensorrt_llm|lmdeploy|aphrodite|dynamo\.trtllm)(\.[\w.]+)?|text-generation-launcher"
    r"|llama-server)"
)

type Role = Literal["trainer", "sampler"]


@dataclass(kw_only=True)
class Launch:
    source: str
    folder: Path = field(default_factory=Path)
    env: dict[str, str] | None = None
    """None: not supplied, and so unknown. In a supplied set, a missing variable has its default."""
    words: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    """The text of files that the source itself writes."""
    set_after_import: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Why the process may start with something other than what was read."""
    _indexed: tuple[list[str], dict[str | None, int]] = field(default=([], {}), repr=False, compare=False)

    def has(self, *flags: str) -> bool:
        return any(flag in self._last_places() for flag in flags)

    def value(self, *flags: str) -> str | None:
        """The last one's value, as argparse takes it."""
        if (index := max(self._last_places().get(flag, -1) for flag in flags)) < 0:
            return None
        if "=" in (word := self.words[index]):
            return word.partition("=")[2]
        if index + 1 == len(self.words) or self.words[index + 1].startswith("--"):
            raise InputError(f"{self.source}: {word} has no value. Add one.")
        return self.words[index + 1]

    def choice(self, *flags: str) -> str | None:
        value = self.literal(*flags)
        return value and value.lower()

    def number(self, *flags: str, default: int, least: int = 1) -> int:
        value = self.literal(*flags)
        if value is None:
            return default
        if not re.fullmatch(r"[0-9]{1,9}", value) or int(value) < least:
            raise InputError(
                f"{self.source}: {flags[0]} is '{value}'. Give a whole number of {least} or more."
            )
        return int(value)

    def locate(self, name: str, folder: Path | None = None) -> Path | None:
        """A file that a flag or variable names: beside the source, or from the working folder."""
        candidates = ((folder or self.folder) / name, self.folder / name, Path(name))
        return next(filter(os.path.isfile, candidates), None)  # Path's own raises for an overlong name

    def recipe(self, name: str) -> Recipe:
        if name in self.files:
            return recipe_from_yaml(self.files[name], name)
        return load_recipe(self.locate(name) or name)

    def literal(self, *flags: str) -> str | None:
        value = self.value(*flags)
        if value is not None and "$" in value:
            raise InputError(
                f"{self.source}: {flags[0]} is '{value}', which only a shell knows. Write its value."
            )
        return value

    def _last_places(self) -> dict[str | None, int]:
        if self._indexed[0] != self.words:
            self._indexed = [*self.words], {flag_name(word): index for index, word in enumerate(self.words)}
        return self._indexed[1]


def flag_name(word: str) -> str | None:
    return word.partition("=")[0].replace("_", "-") if word.startswith("-") else None


def bf16_ends(launch: Launch) -> tuple[int, int]:
    """How many first and last layers Megatron keeps in BF16."""
    if not launch.has("--first-last-layers-bf16"):
        return 0, 0
    first = launch.number("--num-layers-at-start-in-bf16", default=1, least=0)
    return first, launch.number("--num-layers-at-end-in-bf16", default=1, least=0)
