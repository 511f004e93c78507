"""Cuts the start of a text into windows of tokens."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.study.probe.request import ProbeWarning, Request
from megatron_nvfp4.tasks.tokenizers import has_tokenizer, load_tokenizer

DEFAULT_TOKENS = 384
# A model without a tokenizer reads bytes, as in `train`, unless it plainly was not made for that.
_LARGEST_BYTE_VOCABULARY = 1024


def cut_windows(request: Request, folder: Path | None, config: Any) -> Tensor:
    """[windows, tokens]. `folder` holds the weights; it is None for random ones."""
    length = _window_length(request, config)
    encode, opening = _tokenizer(request, folder, config.vocab_size)
    fresh = length - len(opening)
    tokens = _first_tokens(request.text, request.windows * fresh, encode)
    if len(opening) + len(tokens) < 2:
        raise InputError(f"{request.text_file} is too short to predict a token. Give a few thousand words.")
    if max(tokens) >= config.vocab_size:
        raise InputError(
            f"{request.text_file} holds token {max(tokens)}, and the model has only {config.vocab_size}. "
            "Save the model's own tokenizer beside its weights."
        )
    starts = range(0, max(len(tokens) - fresh, 0) + 1, fresh)
    if len(tokens) < request.windows * fresh:
        warnings.warn(
            f"{request.text_file} has only {len(tokens):,} tokens, too few for {request.windows} windows of "
            f"{length}. The figures rest on {len(starts)} of {len(opening) + min(fresh, len(tokens))}.",
            ProbeWarning,
            stacklevel=2,
        )
    return torch.tensor([opening + tokens[start : start + fresh] for start in starts])


def _window_length(request: Request, config: Any) -> int:
    # Attention here is plainly causal, so a window must not outgrow a sliding one.
    limit = min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 2**62)
    if (request.window_tokens or 0) > limit:
        raise InputError(f"The model attends to {limit:,} tokens at most. Lower --window-tokens to that.")
    return request.window_tokens or min(DEFAULT_TOKENS, limit)


def _tokenizer(
    request: Request, folder: Path | None, vocabulary: int
) -> tuple[Callable[[str], list[int]], list[int]]:
    """The encoder, and the tokens that every sequence opens with."""
    if folder is None or not has_tokenizer(folder):
        if folder and vocabulary > _LARGEST_BYTE_VOCABULARY:
            raise InputError(f"{request.model} has no tokenizer. Save it beside the weights.")
        if folder:
            message = f"{request.model} has no tokenizer, so each byte is a token."
            warnings.warn(message, ProbeWarning, stacklevel=3)
        return lambda text: list(text.encode()), []
    tokenizer = load_tokenizer(folder)
    opening = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    return lambda text: tokenizer.encode(text, add_special_tokens=False, verbose=False), opening


def _first_tokens(text: str, count: int, encode: Callable[[str], list[int]]) -> list[int]:
    """Encodes little more than is needed. The margin keeps the cut away from the tokens used."""
    margin = 256
    characters = 8 * (count + margin)
    while len(tokens := encode(text[:characters])) < count + margin and characters < len(text):
        characters *= 2
    return tokens[:count]
