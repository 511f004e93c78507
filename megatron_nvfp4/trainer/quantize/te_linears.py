"""TransformerEngine's linears, each under a recipe of its own.

Megatron pads rows and refreshes TE's cached weights only under a global format, which would be saved
with the model's config. So that stays unset, and these overrides do both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.trainer.quantize.weight_quantizer import scope_cache


class UnderRecipe:
    """Stands between Megatron's wrapper and TE's module, so it has the last word on the recipe."""

    te_recipe: Any
    row_multiple: int

    def set_extra_state(self, state: Any) -> None:
        """Block formats have no state. An older TE would rebuild its quantizers from the stored recipe."""

    @contextmanager
    def quantizing(self: Any) -> Iterator[bool | None]:
        """Yields `is_first_microbatch`. None caches no weight; True would also overwrite the gradient."""
        from transformer_engine.pytorch import autocast

        cache, own = scope_cache(self), self._fp8_workspaces
        if cache is not None:
            self._fp8_workspaces = cache
        try:
            with autocast(enabled=True, recipe=self.te_recipe):
                yield None if cache is None else False
        finally:
            self._fp8_workspaces = own


class GroupedUnderRecipe(UnderRecipe):
    def forward(self: Any, x: Tensor, counts: Any, **options: Any) -> Any:
        with self.quantizing() as first:
            return super().forward(x, counts, **options | {"is_first_microbatch": first})  # type: ignore[misc]


class DenseUnderRecipe(UnderRecipe):
    def forward(self: Any, x: Tensor, **options: Any) -> Any:
        # Under sequence parallelism one side holds every rank's rows, and each rank's part is padded.
        mode, ranks = self.parallel_mode, self.tp_size if self.sequence_parallel else 1
        parts_in, parts_out = (ranks if mode == "row" else 1), (ranks if mode == "column" else 1)
        rows, padded = x.shape[:-1].numel() // parts_in, x
        if missing := -rows % self.row_multiple:
            parts = x.reshape(parts_in, rows, -1)
            # Copies of a row change no scale, even behind a norm with a bias.
            padded = torch.cat([parts, parts[:, -1:].detach().expand(-1, missing, -1)], 1).flatten(0, 1)
        with self.quantizing() as first:
            result = super().forward(padded, **options | {"is_first_microbatch": first})  # type: ignore[misc]
        if not missing:
            return result
        out, *rest = result if isinstance(result, tuple) else (result,)
        width = out.shape[-1]
        # A copy: Megatron frees some outputs' storage, and refuses views there.
        out = out.view(parts_out, -1, width)[:, :rows].reshape(-1, *x.shape[1:-1], width).clone()
        return (out, *rest) if rest else out


class PaddedExperts:
    """For `TEGroupedMLP`: pads each expert's rows once, for both of its products."""

    def forward(self: Any, x: Tensor, tokens_per_expert: Tensor, probs: Tensor, **options: Any) -> Any:
        from transformer_engine.pytorch import Fp8Padding, Fp8Unpadding

        counts = tokens_per_expert.tolist()
        multiple = max(getattr(part, "row_multiple", 1) for part in (self.linear_fc1, self.linear_fc2))
        pad = Fp8Padding(len(counts), align_size=multiple)
        x, padded = pad(x, counts)
        probs = pad(probs.unsqueeze(-1), counts)[0].squeeze(-1)
        out, bias = super().forward(x, torch.tensor(padded), probs, **options)  # type: ignore[misc]
        return Fp8Unpadding(len(counts), align_size=multiple)(out, counts), bias
