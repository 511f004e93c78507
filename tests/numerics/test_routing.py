"""A sampler's layer of experts, against the trainer's block run for one choice at a time."""

import pytest
import torch

from megatron_nvfp4 import InputError
from megatron_nvfp4.numerics import operators
from megatron_nvfp4.numerics.experts import expert_block
from megatron_nvfp4.numerics.quantizer import quantize, quantize_experts
from megatron_nvfp4.numerics.routing import routed_experts
from tests.numerics.cases import NUMERICS, TOKENS, WEIGHTS, make_block, same_bits


@pytest.mark.parametrize("name", ["nvfp4-rl", "w4a16", "mxfp8", "bf16"])
def test_each_token_gets_its_own_experts(device, name):
    check_layer(device, name, torch.tensor([[3, 0, 1], [-1, 3, -1], [-1, -1, -1], [1, -1, 0]]))


# Each count selects another tiling, and the last two sort in several spans.
@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [14, 30, 80, 700, 900])
@pytest.mark.parametrize(
    ("name", "hidden", "width"), [("nvfp4-rl", 160, 96), ("nvfp4-rl", 128, 192), ("mxfp8", 96, 32)]
)
def test_uneven_experts_with_widths_that_fill_no_tile(tokens, name, hidden, width):
    scores = torch.rand(tokens, 6, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [2, 2, 4, 1, 0, 2]
    )
    chosen = (scores.topk(3).indices - 2).clamp(min=-1)
    chosen[2] = -1
    check_layer("cuda", name, chosen, hidden=hidden, width=width)


@torch.no_grad()
def check_layer(device, name, chosen, **sizes):
    numerics, chosen = NUMERICS[name], chosen.to(device)
    x, fc1, fc2, _, _ = make_block([len(chosen), 0, 0, 0], device, **sizes)
    probs = torch.rand(chosen.shape, generator=torch.Generator().manual_seed(0)).to(device)
    weights = [
        quantize_experts(w, numerics.weights) if numerics.weights else torch.stack(w) for w in (fc1, fc2)
    ]
    got = routed_experts(x, chosen, probs, *weights, numerics.activations, numerics.activations)

    expected = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(fc1)):
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        if len(tokens):
            own = [fc1[expert]], [fc2[expert]], torch.tensor([len(tokens)])
            expected[tokens] += expert_block(x[tokens], *own, probs[tokens, choices], numerics, numerics)
    assert same_bits(got, expected.to(x.dtype))
    assert got[0].any() and not got[2].any()


@pytest.mark.parametrize("tokens", [0, 1, 700])
def test_the_sort_is_stable_and_leaves_other_ranks_choices_last(device, tokens):
    chosen = torch.randint(-1, 5, (tokens, 3), generator=torch.Generator().manual_seed(0))
    probs = torch.arange(tokens * 3.0).view(tokens, 3)
    found = [part.tolist() for part in operators.sort_by_expert(chosen.to(device), probs.to(device), 5)]
    keys = [key % 6 for key in chosen.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    assert found[:3] == [[keys.count(key) for key in range(6)], [choice // 3 for choice in order], order]
    rows = [row for line in found[3] for row in line]
    assert rows == [-1 if key == 5 else order.index(choice) for choice, key in enumerate(keys)]


def test_choices_of_the_wrong_shape_are_refused():
    x, fc1, fc2, _, probs = make_block([2, 2], "cpu")
    with pytest.raises(InputError, match="4 tokens need"):
        routed_experts(x, torch.zeros(2, 2), probs.view(2, 2), torch.stack(fc1), torch.stack(fc2), None, None)


def test_packed_experts_refuse_what_their_kernels_would_misread():
    x, fc1, fc2, _, probs = make_block([2, 2], "cpu")
    packed, chosen = [quantize_experts(one, WEIGHTS) for one in (fc1, fc2)], torch.zeros(4, 1).long()
    for tokens, weights in (
        (x[:, :, None].expand(-1, -1, 32), packed),
        (x[:, 0], packed),
        (x[:, :32], packed),
        (x, [packed[0], quantize(fc2[0], WEIGHTS)]),
    ):
        with pytest.raises(InputError, match=r"fit weights of shape|one amax for each"):
            routed_experts(tokens, chosen, probs[:, None], *weights, TOKENS, TOKENS)
    with pytest.raises(InputError, match="move their experts"):
        routed_experts(x, chosen.to("meta"), probs[:, None], *packed, TOKENS, TOKENS)
