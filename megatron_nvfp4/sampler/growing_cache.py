"""Decodes with transformers' own cache and attention, which serve every family."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache


class GrowingCache:
    """One batch, padded on the left."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, DynamicCache(config=model.config)
        # transformers renamed this argument within the versions that we support.
        self._argument = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )

    def prefill(self, prompts: list[Tensor], rows: list[int]) -> tuple[Tensor, list[int]]:
        """Starts a sequence for each of `rows`, which name prompts.

        Gives their logits, and where each prompt ends among the tokens that the model saw.
        """
        padded = pad_sequence(prompts, True, -1, "left").to(self._model.device)
        self._mask = padded >= 0
        logits = self._forward(padded.clamp(min=0))
        self.keep(rows)
        return logits[rows], [(index + 1) * padded.shape[1] for index in range(len(prompts))]

    def keep(self, rows: list[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self._mask.device))
        self._mask = self._mask[rows]

    def step(self, tokens: Tensor) -> Tensor:
        self._mask = torch.cat([self._mask, torch.ones_like(self._mask[:, :1])], dim=1)
        return self._forward(tokens[:, None])

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        options = {self._argument: self._cache, "use_cache": True, "logits_to_keep": 1}
        return self._model(tokens, self._mask, positions, **options).logits[:, -1]
