"""The tensors in a folder of safetensors files, read one at a time."""

from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.tensor_headers import list_tensors, open_tensor_file, read_header

# The library maps a file, and what was read counts as memory in use until the file is opened anew.
_BYTES_AN_OPENING = 32 * 2**20


class TensorFiles:
    """Has what transformers would load; and of the rest, the tensors whose names start with `extras`."""

    def __init__(self, folder: Path, extras: tuple[str, ...] = ()) -> None:
        header = cache(read_header)
        self.tensors = dict(list_tensors(folder, header))
        self.unread: dict[Path, str] = {}
        """Files that hold more, and the first such tensor."""
        for path in sorted(folder.glob("[!.]*.safetensors")):
            try:
                unlisted = {name: one for name, one in header(path).items() if name not in self.tensors}
            except InputError:
                self.unread[path] = "something unreadable"
                continue
            self.tensors |= {name: one for name, one in unlisted.items() if name.startswith(extras)}
            if strays := unlisted.keys() - self.tensors.keys():
                self.unread[path] = min(strays)
        self._opened: dict[Path, Any] = {}
        self._bytes_read = 0

    def read(self, name: str, index: int | None = None) -> Tensor:
        """The tensor, or `tensor[index]`."""
        path = self.tensors[name].path
        if path not in self._opened:
            self._opened[path] = open_tensor_file(path, "pt")
        file = self._opened[path]
        mapped = file.get_tensor(name) if index is None else file.get_slice(name)[index]
        self._bytes_read += mapped.nbytes
        if self._bytes_read < _BYTES_AN_OPENING:
            return mapped.clone()
        self._opened, self._bytes_read = {}, 0
        return mapped
