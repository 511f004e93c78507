"""What only a real GPU can show."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import silu

from megatron_nvfp4.numerics import MXFP8, QuantizedTensor, quantize
from megatron_nvfp4.numerics.bitwise import attention, dense
from megatron_nvfp4.numerics.experts import expert_block, weighted_swiglu
from megatron_nvfp4.numerics.linear import grouped_linear, packed_linear
from megatron_nvfp4.numerics.quantizer import quantize_experts
from megatron_nvfp4.numerics.routing import routed_experts
from tests.numerics.by_autograd import check_linear
from tests.numerics.cases import (
    NUMERICS,
    TOKENS,
    WEIGHTS,
    make_block,
    make_weights,
    matches_reference,
    same_bits,
    sampled_block,
)

pytestmark = pytest.mark.gpu
RECIPE = NUMERICS["nvfp4-rl"]


@pytest.mark.parametrize("name", ["nvfp4-rl", "w4a16", "mxfp8", "bf16"])
def test_a_tokens_bits_do_not_depend_on_the_kernel_that_its_batch_selects(name):
    numerics = NUMERICS[name]
    x, fc1, fc2, counts, probs = make_block([0, 2000], "cuda", hidden=2048, width=768)
    x = x * torch.randn_like(x).exp()  # Sums over a wide range of scales must round.
    trained = expert_block(x, fc1, fc2, counts, probs, numerics, numerics)
    held = [quantize_experts(w, numerics.weights) if numerics.weights else torch.stack(w) for w in (fc1, fc2)]
    for rows in (1, 24, 40, 90, 1200):
        counts, fmt = torch.tensor([0, rows], device="cuda"), numerics.activations
        assert same_bits(sampled_block(x[-rows:], held, counts, probs[-rows:], fmt), trained[-rows:])


@pytest.mark.parametrize("outputs", [128, 5120, 20000])
def test_every_tiling_of_a_dense_product_gives_a_token_the_same_bits(outputs):
    x, weight = (torch.randn(rows, 2048, device="cuda").bfloat16() for rows in (9000, outputs))
    x = x * torch.randn_like(x).exp()
    whole = dense.linear(x, weight, dtype=torch.float32)
    for rows in (1, 24, 40, 100, 256, 1200):
        assert same_bits(dense.linear(x[-rows:], weight, dtype=torch.float32), whole[-rows:])


@pytest.mark.parametrize("sequences", [3, 200])
def test_decoding_gives_a_prefill_s_bits_with_the_keys_split_among_programs_or_not(sequences):
    query, key, value = (torch.randn(4096, heads, 128, device="cuda").bfloat16() for heads in (32, 4, 4))
    whole = attention.attend(query, key, value, attention.WholeSequences((4096,)).sequences("cuda"), 0.1)
    rows, each = torch.randperm(4096, device="cuda")[:sequences], torch.arange(sequences, device="cuda")
    decoded = attention.Sequences(attention.spans_of(each, each * 0 + 1, each * 0, rows + 1), 1)
    assert same_bits(attention.attend(query[rows], key, value, decoded, 0.1), whole[rows])


@pytest.mark.parametrize("name", ["nvfp4-rl", "w4a16", "mxfp8"])
def test_a_full_gpu_gives_a_token_the_same_bits_every_time(name):
    """A race between the tensor cores and the widening of weights shows only under load."""
    numerics = NUMERICS[name]
    weights = [
        quantize_experts(make_weights(2, *shape, "cuda") * 64, numerics.weights)
        for shape in ((1536, 2048), (2048, 768))
    ]
    x = torch.randn(12000, 2048, device="cuda").bfloat16()
    probs, chosen = torch.rand(len(x), 128, device="cuda").topk(8)

    def first(tokens):
        return routed_experts(
            x[:tokens], chosen[:tokens], probs[:tokens], *weights, *[numerics.activations] * 2
        )

    widened = first(len(x))
    for tokens in (1, 4, 64, 256, 512, 8192) * 10:
        assert same_bits(first(tokens), widened[:tokens]), tokens


@pytest.mark.parametrize(("outputs", "inputs"), [(2880, 2880), (512, 7168)])
def test_real_widths(outputs, inputs):
    for routing in ([5, 0, 1], [200, 1, 0], [1, 0, 2500]):
        check_linear(RECIPE, routing, outputs, inputs, "cuda")


@pytest.mark.parametrize("name", ["nvfp4-rl", "bf16"])
def test_many_experts_with_lopsided_routing(name):
    check_linear(NUMERICS[name], [0] * 200 + [4000] + [1, 0] * 50, 72, 96, "cuda")


def test_the_host_never_waits_and_a_graph_follows_new_weights_and_routing():
    x, fc1, fc2, counts, probs = make_block([3, 0, 17, 1], "cuda")
    leaves = [x, probs, *fc1, *fc2]

    def step(numerics):
        out = expert_block(x, fc1, fc2, counts, probs, numerics, numerics)
        return out.detach(), *torch.autograd.grad(out, leaves, x.detach())

    for numerics in NUMERICS.values():
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(numerics)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step(numerics)
        counts.copy_(counts.roll(1))
        fc1[2].data.normal_()
        graph.replay()
        assert all(map(same_bits, captured, step(numerics)))


def test_swiglu_has_the_bits_of_a_compiled_one_like_megatrons():
    @torch.compile
    def compiled(hidden, probs):
        gate, up = hidden.chunk(2, -1)
        return (silu(gate) * up * probs).to(hidden.dtype)

    hidden, probs = torch.randn(8192, 1536, device="cuda").bfloat16() * 4, torch.rand(8192, 1, device="cuda")
    assert same_bits(weighted_swiglu(hidden, probs), compiled(hidden, probs))


def test_division_without_a_branch_rounds_correctly_for_every_significand():
    import triton
    import triton.language as tl

    from megatron_nvfp4.numerics.kernels.gpu import division

    @triton.jit
    def divide(numbers, out, SIZE: tl.constexpr):
        at = tl.program_id(0) * 128 + tl.arange(0, 128)
        x = tl.load(numbers + at)
        tl.store(out + at, division.reciprocal(x))
        tl.store(out + SIZE + at, division.quotient(x, 6.0, 1 / 6))
        tl.store(out + 2 * SIZE + at, division.quotient(1536.0, x, division.reciprocal(x)))
        tl.store(out + 3 * SIZE + at, division.quotient(2688.0, x, division.reciprocal(x)))

    x = 1 + torch.arange(1 << 23, device="cuda", dtype=torch.float64) / (1 << 23)
    out = torch.empty(4, len(x), device="cuda")
    divide[(len(x) // 128,)](x.float(), out, len(x), enable_fp_fusion=False)
    assert (out != torch.stack([1 / x, x / 6, 1536 / x, 2688 / x]).float()).sum(1).tolist() == [0] * 4


def test_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    rows = (1 << 20) + 300
    x = torch.randn(rows, 2048, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 50
    for fmt in (TOKENS, WEIGHTS, MXFP8()):
        q = quantize(x, fmt)
        tail = QuantizedTensor(q.codes[-64:], q.scales[-64:], None if q.amax is None else q.amax[-64:], fmt)
        assert matches_reference(tail, x[-64:])
        assert same_bits(q.dequantize()[-64:], tail.dequantize())
    del q, tail

    fc1, fc2 = make_weights(2, 2048, 2048, "cuda"), make_weights(2, 2048, 1024, "cuda")
    probs = torch.rand(rows, device="cuda")

    def last_expert(start):
        part = x[start:].requires_grad_()
        counts = torch.tensor([len(part) - 200, 200], device="cuda")
        out = expert_block(part, fc1, fc2, counts, probs[start:], RECIPE, RECIPE)
        grad, *weights = torch.autograd.grad(out, [part, fc1[1], fc2[1]], part.detach())
        return out[-200:].clone(), grad[-200:].clone(), *weights

    assert all(map(same_bits, last_expert(0), last_expert(rows - 200)))


def test_weights_past_two_to_the_31_elements():
    small, big = make_weights(2, 4096, 4096, "cuda")
    x = torch.randn(3, 4096, device="cuda").bfloat16().requires_grad_()
    counts = torch.tensor([0] * 129 + [3], device="cuda")
    got, expected = (
        grouped_linear(x, w, counts[-len(w) :], RECIPE) for w in ([small.detach()] * 129 + [big], [big])
    )
    assert same_bits(got, expected)
    assert all(map(same_bits, *(torch.autograd.grad(out, [x, big], x.detach()) for out in (got, expected))))


def test_a_nan_weight_stays_visible():
    (weight,) = make_weights(1, 16, 64, "cuda")
    weight.data[3, 5] = torch.nan
    x, counts = torch.randn(2, 64, device="cuda").bfloat16(), torch.tensor([2], device="cuda")
    for fmt in (WEIGHTS, MXFP8()):
        assert packed_linear(x, quantize_experts([weight], fmt), counts, None)[:, 3].isnan().all()


def test_wrong_counts_stop_the_device():
    script = (
        "import torch; from megatron_nvfp4.numerics.linear import *; x = torch.ones(4, 32).cuda().bfloat16();"
        "grouped_linear(x, [x, x], torch.tensor([2, 1]).cuda(), LinearNumerics()).cpu()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode and "must add up" in result.stdout + result.stderr
