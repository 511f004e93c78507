"""Checkpoints seen as Hugging Face tensors, with one for each expert."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.quantizer import FLOAT_TYPES


class Source(Protocol):
    """Opening one checks every name and shape against the config, and that the files are whole."""

    def read(self, name: str) -> Tensor: ...

    def other_names(self) -> Iterable[str]:
        """What lies outside the language model, such as MTP layers or a vision tower."""

    def omissions(self) -> Iterable[str]:
        """A sentence on each part of the model that `read` cannot give."""


def require_finite(tensor: Tensor, name: str) -> Tensor:
    if tensor.dtype in FLOAT_TYPES and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise InputError(f"{name} holds NaN or Inf. Use an undamaged checkpoint.")
    return tensor
