"""The quantized linears and the expert block, against autograd through dequantized operands."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

from megatron_nvfp4 import InputError
from megatron_nvfp4.numerics.experts import expert_block, weighted_swiglu
from megatron_nvfp4.numerics.linear import grouped_linear, linear, packed_linear
from megatron_nvfp4.numerics.quantizer import quantize_experts
from tests.numerics.by_autograd import check_linear
from tests.numerics.cases import (
    NUMERICS,
    WEIGHTS,
    make_block,
    make_weights,
    relative_error,
    same_bits,
    sampled_block,
)

RECIPE = NUMERICS["nvfp4-rl"]
EVERY_NUMERICS = pytest.mark.parametrize("numerics", NUMERICS.values(), ids=NUMERICS)
# On a GPU, each takes another kernel or tiling.
ROUTINGS = {"few": [3, 0, 17, 1], "some": [70, 9], "many": [0, 7, 1930]}


@EVERY_NUMERICS
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_output_and_gradients_equal_autograds(numerics, routing, device):
    check_linear(numerics, routing, 72, 96, device)


@pytest.mark.parametrize("routing", [[0, 0, 1, 0], [130], *ROUTINGS.values()], ids=str)
def test_widths_whose_columns_a_gpu_interleaves(routing, device):
    check_linear(RECIPE, routing, 72, 192, device)


@pytest.mark.parametrize("name", ["nvfp4-rl", "w4a16", "mxfp8", "bf16"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 3e-4)], ids=["32", "16"]
)
def test_other_types(name, dtype, tolerance, device):
    check_linear(NUMERICS[name], ROUTINGS["few"], 40, 64, device, dtype, tolerance)


@pytest.mark.parametrize(
    ("name", "outputs", "inputs"), [("bf16", 37, 21), ("nvfp4-rl", 37, 48), ("w4a16", 270, 336)]
)
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_odd_shapes(name, outputs, inputs, routing, device):
    check_linear(NUMERICS[name], routing, outputs, inputs, device)


@EVERY_NUMERICS
def test_zero_tokens(numerics, device):
    x = torch.zeros(0, 32, dtype=torch.bfloat16, device=device, requires_grad=True)
    fc1, fc2 = make_weights(2, 64, 32, device), make_weights(2, 32, 32, device)
    counts, probs = torch.tensor([0, 0], device=device), torch.zeros(0, device=device)
    out = expert_block(x, fc1, fc2, counts, probs, numerics, numerics)
    out.sum().backward()
    assert out.shape == x.grad.shape == (0, 32)
    assert not any(weight.grad.any() for weight in fc1 + fc2)


@pytest.mark.parametrize("name", ["nvfp4-rl", "bf16"])
def test_strided_operands(name, device):
    x = torch.randn(64, 12, device=device).bfloat16().T
    weights = [weight.T for weight in make_weights(2, 64, 32, device)]
    counts = torch.tensor([5, 0, 7], device=device)[::2]
    dense = x.contiguous(), [weight.contiguous() for weight in weights], counts.int()
    got, expected = grouped_linear(x, weights, counts, NUMERICS[name]), grouped_linear(*dense, NUMERICS[name])
    assert relative_error(got, expected) < 1e-3


def test_per_token_scales_hide_the_batch_and_later_tokens(device):
    x = torch.randn(12, 64, device=device).bfloat16()
    x[0, 0], x[-1, 0] = 5, 7  # Maxima a power of two apart would give equal bits under any scaling.
    changed = torch.cat((x[:5], x[5:] * 37))
    (weight,) = make_weights(1, 32, 64, device)
    for numerics, independent in ((RECIPE, True), (replace(RECIPE, activations=WEIGHTS), False)):
        first = linear(changed, weight, numerics)[:5]
        assert same_bits(first, linear(x, weight, numerics)[:5]) == independent
        assert same_bits(first[:1], linear(x[:1], weight, numerics)) == independent


@pytest.mark.parametrize(("backward", "low", "high"), [("dequantized", 0.28, 0.30), ("high_precision", 1, 1)])
def test_what_backward_saves(backward, low, high, device):
    x = torch.randn(24, 768, device=device).bfloat16().requires_grad_()
    (weight,) = make_weights(1, 16, 768, device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        linear(x, weight, replace(RECIPE, backward=backward))
    of_input = sum(t.untyped_storage().nbytes() for t in saved if len(t) == len(x))
    assert low <= of_input / x.nbytes <= high
    assert high >= (sum(t.nbytes for t in saved) - 8) / (x.nbytes + weight.nbytes)  # 8 bytes of counts


@EVERY_NUMERICS
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_activation_stays_visible(numerics, poison, device):
    x = torch.randn(4, 32, device=device).bfloat16()
    x[1, 7] = poison
    weights = make_weights(2, 16, 32, device)
    out = grouped_linear(x, weights, torch.tensor([2, 2], device=device), numerics)
    out.backward(torch.ones_like(out))
    assert not out[1].isfinite().any()
    assert not weights[0].grad.isfinite().all()
    assert out[2:].isfinite().all() and weights[1].grad.isfinite().all()


@EVERY_NUMERICS
def test_the_block_is_its_three_steps_and_the_sampler_agrees(numerics, device):
    x, fc1, fc2, counts, probs = make_block(ROUTINGS["few"], device)
    fused = expert_block(x, fc1, fc2, counts, probs, numerics, numerics)
    hidden = grouped_linear(x, fc1, counts, numerics)
    steps = grouped_linear(weighted_swiglu(hidden, probs), fc2, counts, numerics)
    assert same_bits(fused, steps)
    grad, leaves = torch.randn_like(fused), [x, probs, *fc1, *fc2]
    assert all(
        map(same_bits, torch.autograd.grad(fused, leaves, grad), torch.autograd.grad(steps, leaves, grad))
    )

    held = [quantize_experts(w, numerics.weights) if numerics.weights else torch.stack(w) for w in (fc1, fc2)]
    assert same_bits(sampled_block(x, held, counts, probs, numerics.activations), fused)
    if numerics.weights:
        assert same_bits(packed_linear(x, held[0], counts, numerics.activations), hidden)


@pytest.mark.parametrize("width", [24, 300])
def test_swiglu_equals_autograds(width, device):
    hidden = (torch.randn(70, 2 * width, device=device) * 3).requires_grad_()
    probs = torch.rand(70, 1, device=device, requires_grad=True)
    got = weighted_swiglu(hidden, probs)
    expected = silu(hidden[:, :width]) * hidden[:, width:] * probs
    grad = torch.randn_like(got)
    gradients = [torch.autograd.grad(out, [hidden, probs], grad) for out in (got, expected)]
    assert max(relative_error(got, expected), *map(relative_error, *gradients)) < 1e-6


def test_weights_changed_through_data_are_quantized_afresh(device):
    x, (weight,) = torch.randn(4, 32, device=device).bfloat16(), make_weights(1, 16, 32, device)
    before = linear(x, weight, RECIPE)
    weight.data.mul_(2)
    assert same_bits(linear(x, weight, RECIPE), before * 2)


def test_autocast_changes_nothing(device):
    x, (weight,) = torch.randn(4, 64, device=device).bfloat16(), make_weights(1, 16, 64, device)
    with torch.autocast(device):
        inside = linear(x, weight, RECIPE)
    assert same_bits(inside, linear(x, weight, RECIPE))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": torch.tensor([2, 1])}, "add up"),
        ({"counts": torch.tensor([5, -1])}, "add up"),
        ({"counts": torch.tensor([4])}, "each of 2 experts"),
        ({"counts": torch.tensor([2.0, 2.0])}, "int32 or int64"),
        ({"x": torch.ones(4, 48)}, "does not fit"),
        ({"weights": [torch.ones(16, 32), torch.ones(8, 32)]}, "one shape"),
        ({"bias": torch.ones(16)}, "bias must have shape"),
        (
            {"packed": lambda: quantize_experts([torch.ones(16, 32)] * 2, replace(WEIGHTS, e4m3_max=448))},
            "packed holds",
        ),
    ],
)
def test_bad_operands_are_refused(change, message):
    good = {"x": torch.ones(4, 32), "weights": [torch.ones(16, 32)] * 2, "counts": torch.tensor([2, 2])}
    change = {name: value() if callable(value) else value for name, value in change.items()}
    with pytest.raises(InputError, match=message):
        grouped_linear(**good | change, numerics=RECIPE)
