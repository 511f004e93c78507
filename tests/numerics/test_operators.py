"""The operators as `torch.library` and `torch.compile` see them."""

import pytest
import torch

from megatron_nvfp4.numerics import MXFP8, operators
from megatron_nvfp4.numerics.experts import expert_block
from megatron_nvfp4.numerics.matmul import packed_parts
from megatron_nvfp4.numerics.operators import format_key
from megatron_nvfp4.numerics.quantizer import quantize_experts
from tests.numerics.cases import NUMERICS, TOKENS, WEIGHTS, make_block, same_bits, sampled_block


@pytest.mark.long
def test_every_operator_passes_opcheck(device):
    x, fc1, fc2, counts, probs = make_block([3, 0, 5], device)
    fc2 = packed_parts(quantize_experts(fc2, WEIGHTS))
    x, probs, fc1 = x.detach(), probs.detach(), [weight.detach() for weight in fc1]
    grad, q = x.repeat(1, 3), quantize_experts(fc1, WEIGHTS)
    packed, tokens = (q.codes, q.scales, q.amax, format_key(WEIGHTS)), format_key(TOKENS)
    calls = [
        ("row_amax", x),
        ("matrix_amax", fc1),
        ("quantize_rows", x, probs, None, tokens, True),
        ("quantize_rows", x, None, None, format_key(MXFP8()), False),
        ("quantize_matrices", fc1, *packed[2:]),
        ("quantize_matrices_into", fc1, *packed[2:], q.codes.clone(), q.scales.clone()),
        ("widen", *packed, torch.bfloat16),
        ("swiglu", x, probs),
        ("swiglu_gradient", x[:, :32], x, probs),
        ("product", x, fc1, counts, None, True),
        ("packed_product", x, probs, tokens, *packed, counts, None, x.dtype),
        ("packed_experts", x[:2], counts.repeat(2, 1) % 3, probs[:6].view(2, 3), *packed, *fc2, tokens, None),
        ("packed_input_gradient", grad, *packed, counts),
        ("weight_gradient", grad, x, counts),
        ("sort_by_expert", counts.repeat(2, 1) - 1, probs[:6].view(2, 3), 5),
        ("add_rows", x, counts.int().repeat(2, 1) - 1),
    ]
    defined = {name for name, value in vars(operators).items() if isinstance(value, torch._ops.OpOverload)}
    assert {name for name, *_ in calls} == defined
    for name, *arguments in calls:
        torch.library.opcheck(getattr(operators, name), tuple(arguments))


@pytest.mark.long
def test_the_blocks_compile_to_one_graph_for_all_token_counts(device):
    recipe, backend = NUMERICS["nvfp4-rl"], "inductor" if device == "cuda" else "aot_eager"
    train = torch.compile(expert_block, fullgraph=True, dynamic=True, backend=backend)
    sample = torch.compile(sampled_block, fullgraph=True, dynamic=True, backend=backend)
    for routing, stance in (([4, 3], "default"), ([0, 41], "fail_on_recompile")):
        x, fc1, fc2, counts, probs = make_block(routing, device)
        packed = quantize_experts(fc1, WEIGHTS), quantize_experts(fc2, WEIGHTS)
        with torch.compiler.set_stance(stance):
            got = train(x, fc1, fc2, counts, probs, recipe, recipe)
            sampled = sample(x, packed, counts, probs, TOKENS)
        expected = expert_block(x, fc1, fc2, counts, probs, recipe, recipe)
        assert same_bits(got, expected) and same_bits(sampled, expected)
        gradients = [torch.autograd.grad(out, [x, probs, *fc1, *fc2], x.detach()) for out in (got, expected)]
        assert all(map(same_bits, *gradients))
