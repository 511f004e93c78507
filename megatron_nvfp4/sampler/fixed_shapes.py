"""Decodes with a cache of fixed size and our attention kernel, so that a step can be one CUDA graph."""

import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from megatron_nvfp4.decoder.attention import Batch, cache_and_attend
from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.numerics.bitwise.attention import Sequences, spans_of
from megatron_nvfp4.numerics.bitwise.gated_delta import States, state_lines
from megatron_nvfp4.numerics.cache_rows import Slots
from megatron_nvfp4.sampler.graphs import Graphs

# From tokens to the logits of the wanted rows, or of all.
type Forward = Callable[[Tensor, Batch, Tensor | None], Tensor]

_NAME = "megatron_nvfp4"
# A capture costs about two steps, and one more must run before it.
_STEPS_WORTH_A_GRAPH = 8


def transformers_forward(model: Any) -> Forward:
    """The model stays transformers': it calls `_attention` through its `AttentionInterface`."""
    AttentionInterface.register(_NAME, _attention)
    model.set_attn_implementation(_NAME)

    def forward(tokens: Tensor, batch: Batch, wanted: Tensor | None) -> Tensor:
        options = {"use_cache": False, "logits_to_keep": 0 if wanted is None else wanted, "our_batch": batch}
        return model(tokens[None], position_ids=batch.positions[None], **options).logits[0]

    return forward


class FixedShapes:
    """One batch. The cache has a line for rows that only fill a graph, then prompts, then responses.

    A gated delta layer's states have the lines of `_slots`.
    """

    def __init__(
        self, forward: Forward, max_new_tokens: int, graphs: Graphs, formats: Mapping[int, CacheFormat]
    ) -> None:
        self._formats = formats
        self._model, self._steps_left, self._graphs = forward, max_new_tokens - 1, graphs
        self._stored: dict[int, tuple[Tensor, ...]] = {}
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._warm = False

    def prefill(self, prompts: list[Tensor], rows: list[int]) -> tuple[Tensor, list[int]]:
        """As `GrowingCache.prefill`. The sequences of one prompt share its lines."""
        device, sizes, steps = self._graphs.device, [len(prompt) for prompt in prompts], self._steps_left
        ends, self._longest = list(accumulate(sizes)), max(sizes) + steps + 1
        self._size = 1 + ends[-1] + len(rows) * steps
        prompt_lines, new_lines = torch.arange(1, self._size).split([ends[-1], len(rows) * steps])
        shared, own = prompt_lines.split(sizes), new_lines.view(len(rows), steps)
        tables = [own.new_zeros(1), *(torch.cat([shared[row], own[at]]) for at, row in enumerate(rows))]
        self._slots = pad_sequence(tables, True).to(device, torch.int32)
        # For each row: its token, its line of `_slots`, its position, and 1 unless it only fills.
        state = [(0, at + 1, sizes[row], 1) for at, row in enumerate(rows)]
        self._state = torch.tensor(state, device=device).T.contiguous()

        first_of = {row: at + 1 for at, row in enumerate(rows)}
        spans = [(ends[row] - size, size, first_of[row], size) for row, size in enumerate(sizes)]
        sequences = Sequences(
            torch.tensor(spans, dtype=torch.int32, device=device), max(sizes), slots=self._slots
        )
        positions = torch.cat([torch.arange(size) for size in sizes])
        inputs = torch.cat(prompts).to(device), positions.to(device), prompt_lines.to(device)
        logits = self._forward(*inputs, sequences, torch.tensor(ends, device=device) - 1)
        sources = torch.tensor([first_of[row] for row in rows], device=device)
        for stored in chain(*self._states.values()):  # unlike keys, these change with each token
            stored[1:] = stored[sources]
        return logits[rows], ends

    def keep(self, rows: list[int]) -> None:
        kept = self._state[:, rows]
        if self._graph is None or 2 * len(rows) <= self._state.shape[1]:
            self._state, self._graph = kept, None
        else:
            self._state.zero_()[:, : len(rows)] = kept

    def step(self, tokens: Tensor) -> Tensor:
        """The result holds until the next step."""
        self._state[0, : len(tokens)] = tokens
        if self._graph is None and self._warm and self._graph_pays():
            self._graph, self._logits = self._graphs.capture(self._step)
        self._steps_left, self._warm = self._steps_left - 1, True
        if self._graph is None:
            return self._step()
        self._graph.replay()
        return self._logits[: len(tokens)]

    def _graph_pays(self) -> bool:
        # Beside a trainer in another thread, any wait of its for the device would break the capture.
        alone = threading.current_thread() is threading.main_thread()
        return self._graphs.usable and alone and self._steps_left >= _STEPS_WORTH_A_GRAPH

    def _step(self) -> Tensor:
        tokens, owners, positions, running = self._state
        rows = torch.arange(len(tokens), device=tokens.device)
        spans = spans_of(rows, torch.ones_like(rows), owners, positions + 1)
        lines = self._slots[owners, positions].long()
        logits = self._forward(tokens, positions, lines, Sequences(spans, 1, slots=self._slots), None)
        positions += running
        return logits

    def _forward(
        self, tokens: Tensor, positions: Tensor, lines: Tensor, sequences: Sequences, wanted: Tensor | None
    ) -> Tensor:
        """`lines` are the new tokens' places in the cache."""
        states = partial(self._layer_states, cache(lambda: state_lines(sequences.spans[:, 2])))
        store, rows = partial(self._cache, lines), partial(self._packed_rows, lines)
        batch = Batch(positions, self._longest, sequences, store, self._formats, states, rows)
        return self._model(tokens, batch, wanted)

    def _cache(self, lines: Tensor, layer: int, /, *new: Tensor) -> tuple[Tensor, ...]:
        if layer not in self._stored:
            self._stored[layer] = tuple(x.new_empty(self._size, *x.shape[1:]) for x in new)
        for stored, x in zip(self._stored[layer], new, strict=True):
            stored[lines] = x
        return self._stored[layer]

    def _packed_rows(self, lines: Tensor, layer: int, /, *shape: int) -> Slots:
        if layer not in self._stored:
            self._stored[layer] = (lines.new_empty(self._size, *shape, dtype=torch.uint8),)
        return Slots(self._stored[layer][0], lines)

    def _layer_states(
        self, lines: Callable[[], Tensor], layer: int, window: tuple[int, ...], matrix: tuple[int, ...], /
    ) -> States:
        if layer not in self._states:
            count, empty = len(self._slots), self._slots.new_empty
            self._states[layer] = (
                empty(count, *window, dtype=torch.bfloat16),
                empty(count, *matrix, dtype=torch.float32),
            )
        return States(*self._states[layer], lines())


def _attention(
    module: Any, *tensors: Tensor, scaling: float, our_batch: Batch, **_: Any
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in tensors[:3])
    return cache_and_attend(query, key, value, our_batch, module.layer_idx, scaling)[None], None
