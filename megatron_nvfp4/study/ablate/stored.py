"""The JSON files of an ablation's folder, but for the report."""

from pathlib import Path
from typing import Any, Final, Self

from pydantic import BaseModel, PositiveInt

from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.text import read_versioned_json
from megatron_nvfp4.files.writing import write_atomically

FORMAT_VERSION = 1
BACKWARD_MODES: Final = ("dequantized", "high_precision")


class _Stored(BaseModel):
    version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        return validate(Document(read_versioned_json(path, FORMAT_VERSION), {(): str(path)}), cls)

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2))


class Manifest(_Stored):
    settings: dict[str, Any]
    recipes: list[str]
    """Their folders' names."""
    seeds: PositiveInt


class GradientAngles(_Stored):
    device: str
    degrees: dict[str, float | None]
    """For each backward mode. None where a gradient is zero or not finite."""
