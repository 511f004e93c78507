"""The rows of a quantized KV cache, and attention to them."""

import pytest
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from megatron_nvfp4 import InputError
from megatron_nvfp4.decoder.attention import Batch, cache_and_attend
from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.numerics import MXFP8, NVFP4, reference
from megatron_nvfp4.numerics.bitwise.attention import Sequences, WholeSequences, attend_packed
from megatron_nvfp4.numerics.cache_rows import Slots, as_cached, pack, padded, spread, unpack
from megatron_nvfp4.numerics.kernels import cpu

FOUR, EIGHT = NVFP4(scaling="per_token", four_over_six="mse", e4m3_max=256), MXFP8()
FORMATS = {
    "k8v4": CacheFormat(EIGHT, FOUR),
    "k4v4": CacheFormat(FOUR, FOUR),
    "k8v8": CacheFormat(EIGHT, EIGHT),
    "k4v16": CacheFormat(NVFP4(scaling="per_token"), None),
    "k16v8": CacheFormat(None, EIGHT),
}


def normal(device, *shape):
    return torch.randn(shape).bfloat16().to(device)


def error(found, expected):
    return float((found.float() - expected.float()).detach().norm() / expected.detach().float().norm())


def test_a_row_has_the_stated_bytes(device):
    key, value = normal(device, 2, 5, 3, 128)
    query = torch.zeros_like(key)  # which steers no code
    codes8, scales8 = reference.quantize_mxfp8(key.cpu().view(15, 128))
    amax = value.cpu().view(15, 128).float().abs().amax(1)
    codes4, scales4 = reference.quantize_nvfp4(value.cpu().view(15, 128), amax, FOUR)
    expected = torch.cat([codes8, codes4, amax[:, None].view(torch.uint8), scales8, scales4], 1)
    assert pack(query, key, value, FORMATS["k8v4"]).cpu().equal(expected.view(5, 3, 208))
    assert [fmt.row_bytes(128) for fmt in FORMATS.values()] == [208, 160, 272, 336, 400]


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_depends_on_no_other_and_holds_what_the_trainer_sees(name, device):
    fmt, (query, key, value) = FORMATS[name], normal(device, 3, 9, 2, 24)
    key[5:], value[5:] = key[5:] * 1000, value[5:] / 1000
    rows = pack(*spread(query, key), padded(value), fmt)
    assert rows[:5].equal(pack(*spread(query[:5], key[:5]), padded(value[:5]), fmt))
    (keys, values), seen = unpack(rows, 24, fmt), as_cached(query, key, value, fmt)
    assert values[..., :24].equal(seen[1]) and error(seen[0], key) < 0.12
    query = normal(device, 9, 2, 24)
    scores = (spread(query, key)[0].float() * keys.float()).sum(2) / 32
    assert error(scores, (query.float() * seen[0].float()).sum(2)) < 0.02


@pytest.mark.parametrize("name", ["k4v4", "k8v8"])
@pytest.mark.parametrize(("sharing", "width", "most_left"), [(2, 64, 0.06), (8, 128, 0.15)])
def test_a_keys_own_queries_see_little_of_its_error(name, sharing, width, most_left, device):
    fmt, query, key = FORMATS[name], normal(device, 16, 2 * sharing, width), normal(device, 16, 2, width)
    steered, nearest = unpack(pack(query, key, key, fmt), width, fmt)
    errors = [found.float() - key.float() for found in (steered, nearest)]
    seen = [(query.float().unflatten(1, (2, -1)) @ one[..., None]).square().sum() for one in errors]
    assert seen[0] < most_left * seen[1]
    assert errors[0].square().sum() < 1.1 * errors[1].square().sum()
    assert (steered != nearest).sum(2).max() <= 8


def hard_heads(tokens, heads, sharing, width):
    """Each of the first 20 keys, with its queries, has its own difficulty. Values are the keys, reversed."""
    query, key = normal("cpu", tokens * heads, sharing, width), normal("cpu", tokens * heads, width)
    key[0], key[1], query[2], key[3, 3], query[4, 0, 4] = 0, 0.3, 0, 500, 500
    query[5], key[5, 1:] = 1, key[5, 0] / 3.3  # moves that gain equally
    key[6, 6], query[7, 0, 7], key[8], query[9] = torch.nan, torch.nan, key[8] * 1e-30, query[9] * 1e30
    key[10, 0], key[11, -1], query[12, 0, 0], key[13] = torch.inf, -torch.inf, torch.inf, -0.0
    key[14], key[15], key[16, :16] = key[14] * 1e-39, key[15] * 5e37, key[16, :16] * 1e-6
    key[17], query[18] = (key[17] * 4).round() / 4, query[18] * 1e-20  # ties, and subnormal gains
    key.view(torch.int16)[19, 20] = -1  # a NaN with a sign and a payload
    return (
        query.view(tokens, -1, width),
        key.view(tokens, heads, width),
        key.flip(0).view(tokens, heads, width),
    )


def rows_of_a_cpu(query, key, value, fmt):
    rows = torch.empty(*key.shape[:2], fmt.row_bytes(key.shape[2]), dtype=torch.uint8)
    cpu.pack_rows(query, key, value, fmt.keys, fmt.values, rows, None)
    return rows


@pytest.mark.parametrize(
    ("name", "sharing", "width"),
    [
        *((name, 8, 128) for name in FORMATS),
        *((name, *shape) for name in ("k4v4", "k8v8") for shape in ((1, 32), (3, 64))),
    ],
)
def test_every_device_writes_the_same_rows(name, sharing, width, device):
    # So many on a GPU that some blocks are too close to call for 4/6's estimate.
    fmt, tokens = FORMATS[name], 7 if device == "cpu" else 4099
    inputs = hard_heads(tokens, 3, sharing, width)
    expected = rows_of_a_cpu(*inputs, fmt)
    query, key, value = (x.to(device) for x in inputs)
    found = pack(query, key, value, fmt).cpu()
    assert found.equal(expected), f"tokens, heads and bytes: {(found != expected).nonzero()[:20].tolist()}"

    # As in a sampler: values lie between the other heads, and rows go to scattered lines.
    value, lines = torch.cat([query, key, value], 1)[:, -3:], torch.randperm(tokens + 5)[1 : tokens + 1]
    pool = torch.full((tokens + 5, *expected.shape[1:]), 0xA5, dtype=torch.uint8)
    found = pack(query, key, value, fmt, Slots(pool.to(device, copy=True), lines.to(device)))
    assert found.cpu().equal(pool.index_put((lines,), expected))


@pytest.mark.parametrize("name", ["k4v4", "k8v8"])
def test_zeros_and_nans_steer_nothing(name, device):
    fmt, (query, key, _) = FORMATS[name], hard_heads(20, 1, 2, 64)
    rows = pack(query.to(device), key.to(device), key.to(device), fmt)
    steered, nearest = (rows[:, 0, fields.codes] for fields in fmt.fields(64))
    assert steered[[0, 2, 6, 7]].equal(nearest[[0, 2, 6, 7]]) and not steered.equal(nearest)
    assert unpack(rows, 64, fmt)[0][6].isnan().any()


def test_values_in_any_layout_give_the_same_rows(device):
    fmt, (query, key, value) = FORMATS["k4v4"], normal(device, 3, 3, 2, 32)
    expected = pack(query, key, value, fmt)
    shifted, spaced = pad(value, (1, 15))[..., 1:33], pad(value, (0, 4))[..., :32]
    for other in (
        shifted,
        spaced,
        value.mT.contiguous().mT,
        value.transpose(0, 1).contiguous().transpose(0, 1),
    ):
        assert pack(query, key, other, fmt).equal(expected)
    assert pack(*spread(query[:0], key[:0]), value[:0], fmt).shape == (0, *expected.shape[1:])


@pytest.mark.parametrize(("lines", "heads", "size"), [(3, 1, 80), (4, 2, 80), (4, 1, 96)])
def test_slots_of_another_shape_are_refused(lines, heads, size):
    slots = Slots(torch.zeros(9, heads, size, dtype=torch.uint8), torch.arange(lines))
    with pytest.raises(InputError, match=f"do not fit {lines} lines of a cache"):
        pack(*normal("cpu", 3, 4, 1, 64), FORMATS["k4v4"], slots)


@pytest.mark.parametrize(("width", "value_width"), [(64, 32), (48, 48), (1024, 1024)])
def test_heads_of_other_widths_are_refused(width, value_width):
    with pytest.raises(InputError, match="must be padded alike"):
        pack(*normal("cpu", 2, 4, 1, width), normal("cpu", 4, 1, value_width), FORMATS["k4v4"])


def test_queries_of_other_tokens_are_refused():
    with pytest.raises(InputError, match="are not those of the keys"):
        pack(normal("cpu", 3, 2, 64), *normal("cpu", 2, 4, 1, 64), FORMATS["k4v4"])


def test_the_rotation_is_sylvesters(device):
    expected = torch.ones(1, 1)
    for _ in range(6):
        expected = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), expected)
    units = torch.eye(64, dtype=torch.bfloat16, device=device)[:, None]
    query, key = (x.cpu().float() for x in spread(torch.cat([units, 2 * units, 3 * units], 1), -units))
    assert query.equal(expected[:, None] * torch.tensor([[1], [2], [3]])) and key.equal(-expected[:, None])


@pytest.mark.parametrize("width", [24, 128])
def test_a_head_is_rotated_alike_in_any_place(width, device):
    query = normal(device, 70, 3, width)
    whole, keys = spread(query, query[:, 1:2])
    assert keys.equal(whole[:, 1:2]) and spread(query[69:], query[69:])[0].equal(whole[69:])
    assert error(whole.float().norm(dim=2), query.float().norm(dim=2) * whole.shape[2] ** 0.5) < 0.002


@pytest.mark.parametrize(
    ("name", "width", "length"),
    [("k8v4", 128, 600), ("k4v4", 64, 135), ("k8v8", 32, 135), ("k4v16", 24, 135), ("k16v8", 16, 135)]
    # Each pair of format and width has a layout of its own in a GPU's registers.
    + [(name, width, 270) for name in FORMATS for width in (32, 64, 128)],
)
def test_training_prefill_and_decoding_give_the_same_bits(name, width, length, device):
    fmt, scale = FORMATS[name], width**-0.5
    inputs = [normal(device, length, heads, width).requires_grad_() for heads in (2, 1, 1)]
    inputs[2].data *= torch.rand(length, 1, 1).to(inputs[2]) * 4  # so that each outer scale matters
    positions = torch.arange(length, device=device)
    whole = WholeSequences((length,)).sequences(device)
    out = cache_and_attend(*inputs, Batch(positions, length, whole, lambda _, *new: new, {0: fmt}), 0, scale)

    def ordinary(*tensors):
        heads_first = (tensor.float().transpose(0, 1)[None] for tensor in tensors)
        result = scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True)
        return result[0].transpose(0, 1)

    expected = ordinary(inputs[0], *as_cached(*inputs, fmt))
    assert error(out, expected) < 0.008 < 0.02 < error(out, ordinary(*inputs))
    slope = normal(device, *out.shape)
    gradients = (torch.autograd.grad(result, inputs, slope.to(result)) for result in (out, expected))
    assert max(map(error, *gradients)) < 0.015

    slots = torch.randperm(length + 3, device=device)[None, :length].int()
    stored = torch.full((length + 3, 1, fmt.row_bytes(width)), 255, dtype=torch.uint8, device=device)
    for start, stop in ((0, 1), (1, 64), (64, 65), (65, length - 1), (length - 1, length)):
        spans = torch.tensor([[0, stop - start, 0, stop]], dtype=torch.int32, device=device)
        sequences, own = Sequences(spans, stop - start, slots=slots), Slots(stored, slots[0, start:stop])
        batch = Batch(positions[start:stop], length, sequences, None, {0: fmt}, rows=lambda *_, own=own: own)
        with torch.no_grad():
            assert cache_and_attend(*(x[start:stop] for x in inputs), batch, 0, scale).equal(out[start:stop])


def test_rows_of_another_format_are_refused():
    x = normal("cpu", 4, 1, 64)
    with pytest.raises(InputError, match="do not fit a cache"):
        attend_packed(
            x, pack(x, x, x, FORMATS["k4v4"]), FORMATS["k8v4"], WholeSequences((4,)).sequences("cpu"), 1
        )
