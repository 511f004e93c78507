"""Reads slices of a torch distributed checkpoint, without process groups and without running its pickles."""

import io
import pickle
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from megatron_nvfp4.errors import InputError


@dataclass(frozen=True)
class _Chunk:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    path: Path
    start: int
    length: int


class DistributedFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._common: _Chunk | None = None
        self._whole: set[str] = set()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._chunks: dict[str, list[_Chunk]] = defaultdict(list)
        self._by_index: dict[tuple[str, int], dict[tuple[int, ...], list[_Chunk]]] = {}
        try:
            with (folder / ".metadata").open("rb") as file:
                self._list_chunks(_InertUnpickler(file).load().state, folder)
        except Exception as error:  # a damaged pickle raises nearly anything
            raise InputError(
                f"{folder / '.metadata'} is missing or damaged ({error!r}). Use another checkpoint."
            ) from None

    def require_whole(self, key: str) -> None:
        for chunk in () if key in self._whole else self._chunks[key]:
            if not chunk.path.is_file() or chunk.path.stat().st_size < chunk.start + chunk.length:
                raise InputError(f"{chunk.path}, which holds {key}, is missing or truncated. Copy it again.")
        self._whole.add(key)

    def settings(self) -> dict[str, Any]:
        """The model's settings as Megatron-Bridge or Megatron-LM recorded them, if either did."""
        described, legacy = self._folder / "run_config.yaml", self._folder / "common.pt"
        try:
            if described.exists():
                model = yaml.safe_load(described.read_bytes())["model"]
                return model | (model.get("transformer") or {})
            if not (self._common or legacy.exists()):
                return {}
            common = _unpickle(_bytes_of(self._common) if self._common else legacy.read_bytes())
            arguments = (common[0] if isinstance(common, list) else common).get("args")
            return dict(getattr(arguments, "state", arguments) or {})
        except Exception as error:  # as above
            raise InputError(
                f"The settings saved in {self._folder} are damaged ({type(error).__name__}). Use another "
                "checkpoint."
            ) from None

    def read(self, key: str, index: tuple[int, ...]) -> Tensor:
        """`tensor[index]`. Megatron stacks layers and experts so that a chunk lies within one."""
        depth = len(index)
        if (key, depth) not in self._by_index:
            self._by_index[key, depth] = defaultdict(list)
            for chunk in self._chunks[key]:
                self._by_index[key, depth][chunk.offsets[:depth]].append(chunk)
        chunks = self._by_index[key, depth][index]
        pieces = [self._load(key, chunk)[(0,) * depth] for chunk in chunks]
        shape = torch.Size(self.shapes[key][depth:])
        if sum(piece.numel() for piece in pieces) != shape.numel():
            raise InputError(
                f"The checkpoint holds only a part of {key}{list(index)}. Use another checkpoint."
            )
        if len(pieces) == 1:
            return pieces[0]
        whole = pieces[0].new_empty(shape)
        for chunk, piece in zip(chunks, pieces, strict=True):
            spans = zip(chunk.offsets[depth:], piece.shape, strict=True)
            whole[tuple(slice(start, start + size) for start, size in spans)] = piece
        return whole

    def _list_chunks(self, metadata: dict[str, Any], folder: Path) -> None:
        places = {
            (index.state["fqn"], tuple(index.state.get("offset") or ())): place.state
            for index, place in metadata["storage_data"].items()
        }
        for key, entry in metadata["state_dict_metadata"].items():
            if key.startswith("common_state/"):
                self._common = _chunk((), (), places[key, ()], folder)
            if "chunks" not in entry.state:
                continue
            self.shapes[key] = tuple(entry.state["size"])
            for chunk in entry.state["chunks"]:
                offsets, sizes = tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])
                self._chunks[key].append(_chunk(offsets, sizes, places[key, offsets], folder))

    def _load(self, key: str, chunk: _Chunk) -> Tensor:
        try:
            content = io.BytesIO(_bytes_of(chunk))
            return torch.load(content, map_location="cpu", weights_only=True).detach().reshape(chunk.sizes)
        except Exception as error:  # as above
            raise InputError(
                f"{key} is damaged in {chunk.path} ({type(error).__name__}). Use another checkpoint."
            ) from None


def _chunk(offsets: tuple[int, ...], sizes: tuple[int, ...], place: dict[str, Any], folder: Path) -> _Chunk:
    return _Chunk(
        offsets, sizes, folder / Path(place["relative_path"]).name, place["offset"], place["length"]
    )


def _bytes_of(chunk: _Chunk) -> bytes:
    with chunk.path.open("rb") as file:
        file.seek(chunk.start)
        return file.read(chunk.length)


def _unpickle(saved: bytes) -> Any:
    """What `torch.save` wrote, with every object inert."""
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _InertUnpickler(archive.open(name)).load()


class _Inert:
    """Stands for whatever a pickle names. It keeps the state that it is given and does nothing."""

    state: Any = ()

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    __setitem__ = append = __init__  # for a subclass of dict or list


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else _Inert

    def persistent_load(self, _: Any) -> None:
        """A tensor's data is not wanted."""
