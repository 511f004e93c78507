"""Reads safetensors files piece by piece. The library maps them, which counts as memory in use."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import read_json_object

_LARGEST_HEADER = 100_000_000  # the format's own limit
_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True, slots=True)
class FileTensor:
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: int) -> "FileTensor":
        return replace(self, shape=self.shape[1:], start=self.start + index * self.nbytes // self.shape[0])

    def read(self) -> Tensor:
        content = torch.empty(self.nbytes, dtype=torch.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                if file.readinto(content.numpy().data) != self.nbytes:
                    raise OSError("it has become shorter")
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error}. Check the file and try again.") from None
        return content.view(self.dtype).view(self.shape)


def list_tensors(folder: Path) -> dict[str, FileTensor]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return dict(_header(folder / "model.safetensors"))
    places = read_json_object(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise InputError(f"{index} has no 'weight_map' from tensors to files. Download it again.")
    headers: dict[str, dict[str, FileTensor]] = {}
    for name, file in places.items():
        if file not in headers:
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise InputError(f"{index} places {name} outside its folder, in {file}. Download it again.")
            if not (folder / file).is_file():
                raise InputError(f"{folder / file}, which holds {name}, is missing. Download it again.")
            headers[file] = dict(_header(folder / file))
        if name not in headers[file]:
            raise InputError(
                f"{folder / file} lacks {name}, which the index places there. Download both again."
            )
    return {name: headers[file][name] for name, file in places.items()}


def _header(path: Path) -> Iterator[tuple[str, FileTensor]]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, _LARGEST_HEADER):
                raise ValueError("it ends inside its header")
            entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
            if entry["dtype"] not in _TYPES:
                raise ValueError(f"{name} has the unsupported type {entry['dtype']}")
            tensor = FileTensor(path, _TYPES[entry["dtype"]], shape, 8 + length + start)
            counts = all(type(number) is int and number >= 0 for number in (start, *shape))
            if not counts or stop - start != tensor.nbytes:
                raise ValueError(f"the size of {name} does not fit its shape")
            if tensor.start + tensor.nbytes > size:
                raise ValueError(f"it ends before {name} does")
            yield name, tensor
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}. Download it again.") from None
