"""What safetensors files and their index say that they hold. Needs no torch."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import read_json_object

INDEX = "model.safetensors.index.json"


@dataclass(frozen=True, slots=True)
class FileTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    def read_bytes(self) -> bytes:
        """The library hands out 8-bit floats only through torch."""
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.start)
            return file.read(self.size)


def read_header(path: Path) -> dict[str, FileTensor]:
    file = open_tensor_file(path, "numpy")
    tensors, start = [], path.stat().st_size
    # The library has checked that the tensors fill the end of the file without a gap.
    for name in reversed(file.offset_keys()):
        tensor = file.get_slice(name)
        dtype, shape = tensor.get_dtype(), tuple(tensor.get_shape())
        size = math.prod(shape) * int((re.findall(r"\d+", dtype) or [8])[0]) // 8
        start -= size
        tensors.append((name, FileTensor(path, dtype, shape, start, size)))
    return dict(reversed(tensors))


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's file."""
    places = read_json_object(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise InputError(f"{folder / INDEX} has no 'weight_map' from tensors to files. Download it again.")
    for file, name in {file: name for name, file in reversed(places.items())}.items():
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise InputError(
                f"{folder / INDEX} places {name} outside its folder, in {file}. Download it again."
            )
    return places


def open_tensor_file(path: Path, framework: str) -> Any:
    try:
        return safe_open(path, framework)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}. Download it again.") from None


def list_tensors(
    folder: Path, header: Callable[[Path], dict[str, FileTensor]] = read_header
) -> dict[str, FileTensor]:
    """Those that transformers would load."""
    single, index = folder / "model.safetensors", folder / INDEX
    if not index.exists() or single.is_file():
        return header(single)  # as in transformers: saving a smaller model may leave the index behind
    places = read_index(folder)
    headers: dict[str, dict[str, FileTensor]] = {}
    for name, file in places.items():
        if file not in headers:
            if not (folder / file).is_file():
                raise InputError(f"{folder / file}, which holds {name}, is missing. Download it again.")
            headers[file] = header(folder / file)
        if name not in headers[file]:
            raise InputError(
                f"{folder / file} lacks {name}, which the index places there. Download both again."
            )
    return {name: headers[file][name] for name, file in places.items()}
