"""A gated delta layer's kernels equal their definition, wherever a sequence lies and however it is cut."""

import os
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from megatron_nvfp4 import InputError
from megatron_nvfp4.decoder.attention import Batch
from megatron_nvfp4.decoder.gated_delta import DeltaHeads, DeltaWeights, gated_delta
from megatron_nvfp4.numerics.bitwise.attention import Sequences, WholeSequences
from megatron_nvfp4.numerics.bitwise.gated_delta import States, convolve, delta_rule, gated_norm, state_lines
from tests.numerics.cases import relative_error, same_bits
from tests.numerics.test_bitwise import check, check_rows, normal

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width


# The interpreter takes a tenth of a second for each token and head of the published width.
SIZES = {"odd": Sizes(1, 2, 6, 10, 3), "published": Sizes(2, 4, 128, 8 if INTERPRETED else 128, 4)}
each_size = pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)


class Layer:
    """Random weights, and the inputs of some tokens. Its heads forget within one to a thousand tokens."""

    def __init__(self, sizes, rows, device):
        self.sizes, count = sizes, sizes.value_heads
        self.heads = DeltaHeads(sizes.key_width, sizes.value_width, count // sizes.key_heads)
        self.projected = normal(device, rows, sizes.channels + 2 * count).detach()
        taps, bias = normal(device, sizes.channels, 1, sizes.taps).detach(), normal(device, count).detach()
        self.weights = DeltaWeights(taps, torch.linspace(-7, 0, count, device=device), bias)

    def inputs(self, rows=slice(None)):
        return self.projected[rows].split([self.sizes.channels, *[self.sizes.value_heads] * 2], 1)

    def __call__(self, rows, sequences, states=None):
        batch = Batch(None, 0, sequences, None, states=states and (lambda *_: states))
        return gated_delta(*self.inputs(rows), self.weights, self.heads, batch, 0)

    def whole(self, rows, *layout):
        return self(rows, WholeSequences(*layout).sequences(self.projected.device))

    def spoilt_states(self, count):
        """As a pool holds them after other requests, or after its memory was released."""
        sizes, full = self.sizes, self.projected.new_full
        windows = full((count, sizes.taps - 1, sizes.channels), torch.nan).mT
        matrices = full((count, sizes.value_heads, sizes.value_width, sizes.key_width), torch.nan).float()
        return States(windows, matrices, None)

    def continued(self, states, *parts):
        """For each part: its sequence's first row, the new tokens' range, and a row of `state_lines`."""
        rows, spans, device = [], [], self.projected.device
        for first, (start, stop), _ in parts:
            spans.append((len(rows), stop - start, 0, stop))
            rows += range(first + start, first + stop)
        lines = state_lines(*torch.tensor([part[2] for part in parts], device=device).T)
        sequences = Sequences(torch.tensor(spans, device=device).int(), max(span[1] for span in spans))
        return rows, self(rows, sequences, replace(states, lines=lines))


def rule_in_float64(query, key, value, write, forget, log_rate, bias):
    """One sequence, with whole matrices as the paper on gated delta networks writes it."""
    sharing, width = value.shape[1] // key.shape[1], key.shape[2]
    query, key = (x.double().repeat_interleave(sharing, 1)[..., None] for x in (query, key))
    query, key = (x / (x.mT @ x + 1e-6).sqrt() for x in (query, key))
    alpha = (-log_rate.double().exp() * functional.softplus(forget.double() + bias)).exp()[..., None, None]
    beta, identity = write.double().sigmoid()[..., None, None], torch.eye(width, device=key.device)
    state, results = key.new_zeros(*value.shape[1:], width), []
    for q, k, v, a, b in zip(query, key, value.double()[..., None], alpha, beta, strict=True):
        state = a * state @ (identity - b * k @ k.mT) + b * v @ k.mT
        results.append((state @ q)[..., 0] / width**0.5)
    return torch.stack(results), state


@each_size
def test_the_convolution_is_its_definition(sizes, device):
    layer, lengths = Layer(sizes, 303, device), (1, 2, 300)
    x, taps = layer.inputs()[0], layer.weights.taps
    got = convolve(x, taps[:, 0], WholeSequences(lengths).sequences(device), None)
    for own, found in zip(x.split(lengths), got.split(lengths), strict=True):
        padded = functional.pad(own.double().T, (sizes.taps - 1, 0))
        expected = functional.silu(functional.conv1d(padded, taps.double(), groups=len(taps))).T
        torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-6)


@each_size
def test_the_rule_is_its_definition(sizes, device):
    length = 24 if INTERPRETED else 1500
    layer = Layer(sizes, length, device)
    query, key = normal(device, 2, length, sizes.key_heads, sizes.key_width).detach()
    value, (_, write, forget) = normal(device, length, sizes.value_heads, sizes.value_width), layer.inputs()
    # The ends of the exponentials, and vectors that are shorter than the epsilon.
    write[2], write[3], forget[4], forget[5], key[6], query[7], key[8] = 200, -200, 200, -200, 0, 0, 1e-4
    inputs = query, key, value.detach(), write, forget, *layer.weights[1:]
    states = replace(layer.spoilt_states(1), lines=state_lines(torch.zeros(1, device=device)))
    got = delta_rule(*inputs, WholeSequences((length,)).sequences(device), states)
    expected, state = rule_in_float64(*inputs)
    torch.testing.assert_close(got.double(), expected, rtol=2**-8, atol=2e-5)
    assert relative_error(states.matrices[0], state) < 5e-5


@each_size
def test_a_sequence_has_the_same_bits_padded_packed_and_on_a_rank_with_fewer_heads(sizes, device):
    layer = Layer(sizes, 20, device)
    padded = layer.whole(slice(None), (10,), 2)
    rows = [1, 3, 5, *range(0, 20, 2)]
    assert same_bits(layer.whole(rows, (3, 10)), padded[rows])
    if sizes.key_heads > 1:
        keys = sizes.key_heads * sizes.key_width
        kinds = [keys, keys, sizes.channels - 2 * keys, sizes.value_heads, sizes.value_heads]
        own = torch.cat([kind.chunk(2)[1] for kind in torch.arange(sum(kinds)).split(kinds)])
        half = Layer(sizes._replace(key_heads=1, value_heads=2), 20, device)
        taps, log_rate, bias = layer.weights
        half.projected, half.weights = (
            layer.projected[:, own],
            DeltaWeights(taps[own[:-4]], log_rate[2:], bias[2:]),
        )
        assert same_bits(half.whole(slice(None), (10,), 2), padded[:, 2:])


@each_size
def test_a_sampler_s_states_give_the_bits_of_whole_sequences(sizes, device):
    layer = Layer(sizes, 20, device)
    whole, states = layer.whole(slice(None), (14, 6)), layer.spoilt_states(6)
    padding = 14, (0, 1), (-1, 5, 1)
    steps = [
        [(0, (0, 1), (3, -1, 0)), (14, (0, 3), (1, -1, 0))],
        # A prefill that leaves a prefix of three tokens, of which one is in the old window.
        [(0, (1, 12), (3, 2, 2)), (14, (3, 3), (1, -1, 0))],
        [(14, (3, 4), (1, 4, 1)), (0, (12, 13), (3, -1, 1)), padding],
        [(0, (3, 5), (2, -1, 0)), (14, (4, 6), (4, -1, 0)), (0, (13, 14), (3, -1, 0))],
        # Another sequence takes a line over.
        [(14, (0, 1), (3, -1, 0))],
        [(14, (1, 2), (3, -1, 0))],
    ]
    for parts in steps:
        rows, got = layer.continued(states, *parts)
        assert same_bits(got, whole[rows])
    assert states.windows[[0, 5]].isnan().all() and states.matrices[[0, 5]].isnan().all()


def test_rows_of_no_sequence_get_zeros(device):
    layer, spans = Layer(SIZES["odd"], 4, device), torch.tensor([[1, 2, 0, 2]], device=device).int()
    assert layer(slice(None), Sequences(spans, 2)).flatten(1).any(1).tolist() == [False, True, True, False]


@pytest.mark.gpu
def test_many_long_sequences_are_decoded_in_a_cuda_graph_with_the_bits_of_one_pass():
    count, length, steps = 40, 2100, 6
    layer = Layer(Sizes(16, 32, 128, 128, 4), count * length, "cuda")
    whole, states = layer.whole(slice(None), (length,) * count), layer.spoilt_states(count)
    for cut in ((0, 700), (700, length - steps)):
        rows, got = layer.continued(states, *((at * length, cut, (at, -1, 0)) for at in range(count)))
        assert same_bits(got, whole[rows])
    own = torch.arange(count, device="cuda")
    rows, states = own * length + length - steps, replace(states, lines=state_lines(own))
    sequences = Sequences(torch.stack([own, own * 0 + 1, own, own * 0 + length], 1).int(), 1)
    assert same_bits(layer(rows, sequences, states), whole[rows])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = layer(rows, sequences, states)
    for _ in range(steps - 1):
        rows += 1
        graph.replay()
        assert same_bits(got, whole[rows])


@pytest.mark.parametrize("width", [24, 128])
def test_the_gated_norm(width, device):
    x, gate, gain = normal(device, 19, 3, width), normal(device, 19, 5, width), normal(device, width)

    def definition(x, gate, gain):
        return functional.rms_norm(x, gain.shape, gain, 0.1) * functional.silu(gate[:, 2:])

    check(lambda x, gate, gain: gated_norm(x, gate[:, 2:], gain, 0.1), definition, x, gate, gain)
    check_rows(lambda both: gated_norm(both[:, :3], both[:, 5:], gain, 1e-6), torch.cat([x, gate], 1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda states: replace(states, matrices=states.matrices.bfloat16()), "in dense float32"),
        (lambda states: replace(states, matrices=states.matrices.mT.contiguous()), "do not fit 1 sequences"),
        (lambda states: replace(states, windows=states.windows.half()), "bfloat16"),
        (lambda states: replace(states, windows=states.windows.mT), "do not fit 1 sequences"),
    ],
)
def test_states_of_another_type_or_shape_are_refused(spoil, message):
    layer = Layer(SIZES["odd"], 2, "cpu")
    with pytest.raises(InputError, match=message):
        layer.continued(spoil(layer.spoilt_states(1)), (0, (0, 2), (0, -1, 0)))
