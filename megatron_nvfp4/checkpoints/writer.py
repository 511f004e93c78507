"""Writes a Hugging Face checkpoint so that its folder appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.files.writing import try_lock
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.targets.checkpoint import checkpoint_metadata


def describing_files(plan: PrecisionPlan, shapes: ModelShapes) -> dict[str, bytes]:
    """config.json, the exclusions and the recipe. Refuses a plan that an engine would misread."""
    config = _without_quantization(shapes.config)
    text_config = config[section] if (section := shapes.family.config_section) else config
    for key, formula in shapes.family.engine_keys.items():
        if key not in text_config and (value := shapes.formulas().value(formula)) is not None:
            text_config[key] = value
    files = {}
    if metadata := checkpoint_metadata(plan, shapes):
        config["quantization_config"] = metadata.quantization_config
        files["hf_quant_config.json"] = _json(metadata.hf_quant_config)
    return files | {"recipe.yaml": plan.resolved_recipe().to_yaml().encode(), "config.json": _json(config)}


def require_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not an empty folder. Remove it, or name a new folder.")
    if out.is_mount():
        raise InputError(f"{out} is a mount point, which cannot be replaced. Name a new folder inside it.")


class CheckpointWriter:
    """Works in a hidden folder beside `out`. Until `commit`, that has no config and no weight file's name."""

    def __init__(self, out: Path) -> None:
        self._out = out.resolve()
        self._staging = self._out.with_name(f".{self._out.name}.partial")
        self._shards: list[list[str]] = []
        self._size = 0
        try:
            self._staging.mkdir(parents=True, exist_ok=True)
            self._handle = os.open(self._staging, os.O_RDONLY | os.O_NOFOLLOW)
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}. Name another folder.") from None
        if not try_lock(self._handle):
            os.close(self._handle)
            raise InputError(f"Another process is writing {self._out}. Wait, or name another folder.")
        with self._writing():
            for leftover in self._staging.iterdir():
                if leftover.is_dir() and not leftover.is_symlink():
                    shutil.rmtree(leftover)
                else:
                    leftover.unlink()

    def add_shard(self, tensors: Mapping[str, Tensor]) -> None:
        with self._writing():
            save_file(dict(tensors), self._unfinished_shard(len(self._shards)), metadata={"format": "pt"})
        self._shards.append(list(tensors))
        self._size += sum(tensor.nbytes for tensor in tensors.values())

    def commit(self, files: Mapping[str, bytes]) -> None:
        count = len(self._shards)
        names = [f"model-{number + 1:05d}-of-{count:05d}.safetensors" for number in range(count)]
        names = ["model.safetensors"] if count == 1 else names
        places = {tensor: name for name, shard in zip(names, self._shards, strict=True) for tensor in shard}
        index = {"metadata": {"total_size": self._size}, "weight_map": places}
        with self._writing():
            for number, name in enumerate(names):
                shard = self._unfinished_shard(number)
                shard.chmod(self._staging.stat().st_mode & 0o666)  # safetensors may ignore the umask
                _flush(shard)
                shard.rename(self._staging / name)
            contents = {"model.safetensors.index.json": _json(index), **files}
            for name in sorted(contents, key="config.json".__eq__):
                (self._staging / name).parent.mkdir(parents=True, exist_ok=True)
                (self._staging / name).write_bytes(contents[name])
                _flush(self._staging / name)
            self._staging.rename(self._out)

    def close(self) -> None:
        """Discards whatever was not committed."""
        shutil.rmtree(self._staging, ignore_errors=True)
        os.close(self._handle)

    def _unfinished_shard(self, number: int) -> Path:
        return self._staging / f"{number}.partial"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise RunError(f"Cannot write {self._out}: {error}. Free some space and try again.") from None


def _without_quantization(config: dict) -> dict:
    """A source's own entry describes the FP8 that was decoded, and may lie in a nested config."""
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def _json(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
