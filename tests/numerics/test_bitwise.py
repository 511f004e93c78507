"""Bitwise mode's kernels: each equals its definition, and gives a row the same bits in any batch."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional

from megatron_nvfp4 import InputError
from megatron_nvfp4.numerics import token_logprobs
from megatron_nvfp4.numerics.bitwise import attention, dense, logprobs, operators, rotary, router
from megatron_nvfp4.numerics.experts import expert_block
from tests.numerics.cases import NUMERICS, make_block, relative_error, same_bits


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=device).to(dtype).requires_grad_()


def check(exact, definition, *inputs, tolerance=4e-3):
    """Values and gradients, against the definition in float64."""
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    got, expected = exact(*inputs), definition(*wide)
    assert relative_error(got, expected) < tolerance
    grad = torch.randn_like(got)
    gradients = torch.autograd.grad(got, inputs, grad), torch.autograd.grad(expected, wide, grad.double())
    assert max(map(relative_error, *gradients)) < 3 * tolerance


@torch.no_grad()
def check_rows(function, x):
    whole = function(x)
    for rows in (slice(0, 1), slice(3, 8), slice(len(x) // 2, None)):
        assert same_bits(function(x[rows]), whole[rows])


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 64), (37, 21), (270, 336)])
def test_linear(outputs, inputs, device):
    x, weight, bias = normal(device, 131, inputs), normal(device, outputs, inputs), normal(device, outputs)
    check(dense.linear, functional.linear, x, weight, bias)
    check_rows(lambda x: dense.linear(x, weight, bias, torch.float32), x)


@pytest.mark.parametrize("width", [16, 200])
def test_norm_and_activations(width, device):
    x, gain = normal(device, 19, 3, width), normal(device, width)
    check(lambda *a: dense.rms_norm(*a, 0.1), lambda x, g: functional.rms_norm(x, g.shape, g, 0.1), x, gain)
    check(
        lambda *a: dense.rms_norm(*a, 0.1, True),
        lambda x, g: functional.rms_norm(x, g.shape, g + 1, 0.1),
        x,
        gain,
    )
    check(dense.swiglu, lambda x: functional.silu(x[..., : width // 2]) * x[..., width // 2 :], x)
    check(dense.sigmoid, torch.sigmoid, x)
    for function in (lambda x: dense.rms_norm(x, gain, 1e-6), dense.sigmoid):
        check_rows(function, x)
    check_rows(dense.swiglu, x.float())


def test_swiglu_at_the_ends_of_the_exponential(device):
    gate = torch.tensor([-1e30, -200, -80, 0, 88, 200, torch.inf, torch.nan], device=device)
    got = dense.swiglu(torch.cat([gate, torch.ones_like(gate)])[None])[0]
    torch.testing.assert_close(got, functional.silu(gate), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["nvfp4-rl", "w4a16", "mxfp8", "bf16"])
def test_experts(name, device):
    x, fc1, fc2, _, _ = make_block([40], device)

    def block(x):
        return expert_block(x, fc1, fc2, torch.tensor([len(x)]), x[:, 0].abs(), *[NUMERICS[name]] * 2)

    check_rows(block, x)


def test_each_head_has_its_own_weights_in_any_layout(device):
    x, weights = normal(device, 70, 3, 40).detach()[..., :24], normal(device, 3, 24, 48).detach().mT
    got = operators.head_product(x, weights)
    assert relative_error(got, torch.einsum("rhi,hoi->rho", x.double(), weights.double())) < 4e-3
    check_rows(lambda rows: operators.head_product(rows, weights), x)


@pytest.mark.parametrize(("turned", "interleaved"), [(24, False), (12, False), (24, True)])
def test_the_rotation_has_the_bits_of_transformers(turned, interleaved, device):
    from transformers.models.glm4_moe.modeling_glm4_moe import apply_rotary_pos_emb

    x, positions = normal(device, 9, 4, 24), torch.randint(5000, (9,), device=device)
    table = rotary.Rotary(1e6, turned).table(5000, x.device)
    angles = positions[:, None] * 1e6 ** (torch.arange(0, turned, 2, device=device) / -turned).double()
    assert (table[positions] - torch.cat([angles.cos(), angles.sin()], 1)).abs().max() < 3e-3
    order = torch.arange(24).view(-1, 2).T.flatten() if interleaved else torch.arange(24)

    def ours(x):
        return torch.cat(rotary.rotate(x[:, :3], x[:, 3:], table, positions, interleaved), 1)[..., order]

    def theirs(x):
        cos, sin = (half.repeat(1, 2) for half in table[positions].chunk(2, 1))
        return apply_rotary_pos_emb(x[..., order], x, cos, sin)[0]

    assert same_bits(ours(x), theirs(x))
    check(ours, theirs, x)


@pytest.mark.parametrize(
    ("width", "turned", "centered"), [(128, 128, False), (128, 64, False), (24, 24, False), (256, 64, True)]
)
@torch.no_grad()
def test_a_sampler_s_fused_steps_have_the_bits_of_the_trainer_s(width, turned, centered, device):
    x, branch, gains = normal(device, 33, 5, width), normal(device, 33 * 5, width), normal(device, 2, width)
    total, normalized = operators.add_and_norm(x.flatten(0, 1), branch, gains[0], 1e-6, centered)
    assert same_bits(total, x.flatten(0, 1) + branch)
    assert same_bits(normalized, dense.rms_norm(total, gains[0], 1e-6, centered))
    angles = rotary.Rotary(1e4, turned).table(33, x.device), torch.arange(33, device=device), False
    heads = x[:, :3], x[:, 3:4]
    apart = rotary.rotate(
        *map(partial(dense.rms_norm, eps=1e-6, zero_centered=centered), heads, gains), *angles
    )
    assert all(map(same_bits, operators.rotate(*heads, *gains, 1e-6, centered, *angles, False), apart))


@pytest.mark.parametrize(
    ("heads", "groups", "width", "value_width", "length"),
    [
        (4, 2, 16, 16, 135),
        (3, 1, 24, 24, 135),
        (2, 1, 128, 128, 700),
        (2, 1, 256, 256, 135),
        (2, 1, 576, 512, 135),
    ],
)
def test_attention_is_the_same_padded_packed_prefilled_and_decoded(
    heads, groups, width, value_width, length, device
):
    short, scale = 70, 1.2 * width**-0.5
    shapes = (heads, width), (groups, width), (groups, value_width)
    padded = [normal(device, length * 2, *shape) for shape in shapes]

    def definition(*tensors):
        q, k, v = (tensor.unflatten(0, (-1, 2)).permute(1, 2, 0, 3) for tensor in tensors)
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return out.permute(2, 0, 1, 3).flatten(0, 1)

    def pack(x):
        return torch.cat([x[1::2][:short], x[::2]])

    def attend_whole(tensors, *layout):
        return attention.attend(*tensors, attention.WholeSequences(*layout).sequences(device), scale)

    def packed(*tensors):
        return attend_whole(map(pack, tensors), (short, length))

    check(lambda *a: attend_whole(a, (length,), 2), definition, *padded)
    check(packed, lambda *a: pack(definition(*a)), *padded)
    whole = attend_whole(padded, (length,), 2)
    assert same_bits(packed(*padded), pack(whole))

    query, key, value = (tensor.detach() for tensor in padded)
    order = torch.randperm(2 * length, device=device)
    slots = order.argsort().view(length, 2).T.contiguous().int()
    for seen, new in ((1, 1), (64, 1), (65, 1), (length, 1), (130, 70)):
        rows = [*range(2 * (seen - new) + 1, 2 * seen, 2), 2 * short]
        spans = torch.tensor([[0, new, 1, seen], [new, 1, 0, short + 1]], dtype=torch.int32, device=device)
        cached = attention.Sequences(spans, new, slots=slots)
        assert same_bits(attention.attend(query[rows], key[order], value[order], cached, scale), whole[rows])


def test_a_context_parallel_rank_gets_its_rows_of_the_whole_result(device):
    whole = attention.WholeSequences((144, 12), 2)
    query, key, value = (normal(device, 312, count, 16) for count in (4, 2, 2))
    expected = attention.attend(query, key, value, whole.sequences(device), 0.3)
    for own in (replace(whole, rank=rank, ranks=3) for rank in range(3)):
        rows = own.places()

        def ours(query, *cached, own=own, rows=rows):
            return attention.attend(query[rows], *cached, own.sequences(device), 0.3)

        assert own.positions().equal(whole.positions()[rows])
        assert same_bits(ours(query, key, value), expected[rows])
        check(ours, lambda *tensors, rows=rows: whole.attend(*tensors, 0.3)[rows], query, key, value)


def test_a_tie_goes_to_the_lower_expert_and_nan_still_gives_distinct_ones(device):
    inf, nan = torch.inf, torch.nan
    logits = [[1, 2, 2, 1, 2], [-0.0, 0, -1, 0, -0.0], [-3, -inf, -2, -inf, -inf], [0, nan, 1, nan, -1]]
    chosen, _ = router.route(torch.tensor(logits, device=device), router.Routing(3, True))
    assert chosen.tolist() == [[1, 2, 4], [0, 1, 3], [2, 0, 1], [1, 3, 2]]


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(("sigmoid", "groups"), [(False, 1), (False, 5), (True, 1), (True, 5)])
def test_the_router_in_any_order_of_the_choices(normalizes, sigmoid, groups, device):
    logits, bias = (
        normal(device, 21, 60, dtype=torch.float32),
        torch.randn(60, device=device) if sigmoid else None,
    )
    routing = router.Routing(6, normalizes, sigmoid, 2.5, groups, min(groups, 2))
    scores = logits.double().sigmoid() if sigmoid else logits.double().softmax(1)
    merits = (scores + bias if sigmoid else scores).unflatten(1, (groups, -1))
    worth = merits.topk(2 if sigmoid else 1).values.sum(2)
    closed = worth < worth.topk(routing.top_groups).values[:, -1:]
    expected = merits.masked_fill(closed[..., None], -torch.inf).flatten(1).topk(6).indices
    weights = scores.gather(1, expected)

    chosen, probs = router.route(logits, routing, bias)
    assert torch.equal(chosen, expected)
    assert relative_error(probs, 2.5 * weights / (weights.sum(1, keepdim=True) if normalizes else 1)) < 1e-6
    check_rows(lambda rows: router.route(rows, routing, bias)[1], logits)
    order = [4, 0, 5, 2, 1, 3]
    assert same_bits(router.route(logits, routing, bias, chosen[:, order])[1], probs[:, order])


def test_combine_adds_in_the_order_of_the_experts(device):
    routing_map = torch.rand(7, 5, device=device).argsort(1) < 3
    results = normal(device, 21, 40)

    def definition(results):
        spread = results.new_zeros(5, 7, 40).masked_scatter(routing_map.T[..., None], results)
        return sum(spread.unbind())

    check(lambda x: router.combine(x, routing_map), definition, results)
    assert same_bits(router.combine(results, routing_map), definition(results.float()).bfloat16())


@pytest.mark.parametrize(("width", "temperature"), [(131, 1.0), (9000, 0.7)])
def test_logprobs_whatever_the_type_and_padding_of_the_logits(width, temperature, device):
    logits, tokens = normal(device, 9, width) * 4, torch.randint(width, (9,), device=device)

    def definition(logits):
        return -functional.cross_entropy(logits / temperature, tokens, reduction="none")

    check(lambda x: token_logprobs(x, tokens, temperature), definition, logits.float(), tolerance=1e-6)
    logits = logits.detach()
    own, padded = (
        token_logprobs(logits, tokens, temperature),
        functional.pad(logits, (0, 5), value=-torch.inf),
    )
    each = torch.full((9,), temperature, device=device)
    for other in (logits, logits.float(), padded, padded[:, :width]):
        assert same_bits(logprobs.log_softmax(other, each).gather(1, tokens[:, None])[:, 0], own)
    check_rows(lambda x: logprobs.log_softmax(x, temperature), logits)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_spoils_its_row(poison, device):
    logits = torch.zeros(2, 40, device=device)
    logits[0, 7] = poison
    assert token_logprobs(logits, torch.tensor([0, 0], device=device)).isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: token_logprobs(x, torch.zeros(3)), "one token for each row"),
        (lambda x: token_logprobs(x, torch.zeros(2), 0), "above 0"),
        (lambda x: dense.linear(x, x.float()), "bfloat16"),
        (lambda x: dense.linear(x, x.T), "does not fit"),
        (lambda x: dense.rms_norm(x, x[:, 0], 0.1), "does not fit"),
    ],
)
def test_bad_operands_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.ones(2, 4).bfloat16())
