"""What `export` reads: checkpoints seen as Hugging Face tensors, with one for each expert."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor


class Source(Protocol):
    """Opening one checks every name and shape against the config, and that the files are whole."""

    def read(self, name: str) -> Tensor: ...

    def other_names(self) -> Iterable[str]:
        """What lies outside the language model, such as MTP layers or a vision tower."""
