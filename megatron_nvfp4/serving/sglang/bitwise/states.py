"""SGLang's pool of recurrent states, as gated delta layers take it.

SGLang hands out the lines, and copies a cached prefix's state into a request's line before the forward.
"""

from functools import cached_property
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.bitwise.gated_delta import States, state_lines
from megatron_nvfp4.targets.limits import STATE_TYPE


class PoolStates:
    """For one forward."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __call__(self, layer: int, *_: tuple[int, ...]) -> States:
        stored = get_attn_backend().linear_attn_backend.state_layer_cache(layer)
        if stored.temporal.dtype != torch.float32:
            raise InputError(
                f"Bitwise mode does not cover recurrent states in {stored.temporal.dtype}. Add {STATE_TYPE} "
                "float32, or turn bitwise off."
            )
        return States(stored.conv[0], stored.temporal, self._lines)

    @cached_property
    def _lines(self) -> Tensor:
        """Under a CUDA graph, SGLang refills these tensors before each replay, and gives padding line -1."""
        batch, described = self._batch, get_attn_backend().linear_attn_backend.forward_metadata
        own = described.mamba_cache_indices
        # Data-parallel attention may call a decoding step a prefill.
        decodes = batch.logical_forward_mode.is_decode()
        after = torch.ones_like(own) if decodes else batch.mamba_track_aligned_lens()
        if batch.mamba_track_mask is None or after is None:
            return state_lines(own)
        # With `extra_buffer`, the prefix cache gets its states from the layer, at positions that it names.
        return state_lines(own, described.mamba_track_indices.where(batch.mamba_track_mask, -1), after)
