"""What can be known about the GPU's kernels without one."""

import os
import re
import subprocess
import sys
import weakref
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch

from megatron_nvfp4.decoder.attention import Batch
from megatron_nvfp4.decoder.gated_delta import DeltaHeads, DeltaWeights, gated_delta
from megatron_nvfp4.numerics import MXFP8, operators, quantize, token_logprobs
from megatron_nvfp4.numerics.bitwise import attention, dense, rotary, router
from megatron_nvfp4.numerics.bitwise import operators as bitwise
from megatron_nvfp4.numerics.bitwise.gated_delta import States, state_lines
from megatron_nvfp4.numerics.cache_rows import Slots, pack, spread
from megatron_nvfp4.numerics.experts import expert_block, weighted_swiglu
from megatron_nvfp4.numerics.linear import grouped_linear
from megatron_nvfp4.numerics.quantizer import quantize_experts, row_amax
from tests.numerics.cases import FORMATS, NUMERICS, TOKENS, WEIGHTS, make_block, name_of, sampled_block

pytest.importorskip("triton")
import triton
import triton.language as tl

from megatron_nvfp4.numerics.kernels.gpu.tilings import job_for
from tests.numerics.machine_code import unasked_fusions
from tests.numerics.offline_gpu import compiling
from tests.numerics.test_kv_cache import FORMATS as CACHE_FORMATS

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "megatron_nvfp4/numerics/kernels/gpu"
BITWISE = {
    KERNELS / f"{name}.py" for name in ("attention", "dense_product", "log_softmax", "router", "rowwise")
}
PACKED = {KERNELS / "packed_attention.py", KERNELS / "cache_rows.py"}
DELTA = {KERNELS / "gated_delta.py"}
# Bytes of shared memory for one block; for sm_80, the least that sm_86 and sm_89 offer too.
SHARED_MEMORY = {80: 101376, 90: 232448, 100: 232448, 103: 232448}
FAST_ERROR = "per_token-mse-fast-448", 100
# No byte of a weight, an activation or a logprob depends on these.
GRADIENTS = {"_swiglu_gradient", "_logprob_gradient"}


def train(numerics, routing):
    x, fc1, fc2, counts, probs = make_block(routing, "cpu", hidden=512, width=512)
    expert_block(x, fc1, fc2, counts, probs, numerics, numerics).sum().backward()


def check(kernels, capability):
    for kernel in kernels.values():
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
        assert kernel.name in GRADIENTS or not unasked_fusions(kernel), kernel.name
        assert not (kernel.name.startswith("_widen") and ".ftz" in kernel.asm["ptx"]), kernel.name


def launched(files):
    source = "".join(path.read_text() for path in files)
    return set(re.findall(r"def (\w+)\(", source)) & set(re.findall(r"^ +(\w+)\[", source, re.MULTILINE))


def interpret(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    return subprocess.Popen(
        command, cwd=HERE, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def assert_passes(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output


@pytest.fixture(scope="module")
def quick_interpreter_run():
    """Runs beside the compiler's tests."""
    with interpret(
        "test_quantize.py::test_hard_rows_do_not_disturb_each_other",
        "test_quantize.py::test_near_ties_follow_the_exact_error_where_the_fast_one_differs[cpu-mae]",
        "test_linear.py::test_output_and_gradients_equal_autograds[cpu-few-nvfp4-rl]",
        "test_linear.py::test_widths_whose_columns_a_gpu_interleaves[cpu-[0, 0, 1, 0]]",
        "test_routing.py::test_each_token_gets_its_own_experts[cpu-nvfp4-rl]",
        "test_stored_bytes.py",
        "test_kv_cache.py::test_every_device_writes_the_same_rows[cpu-k4v4-3-64]",
        "test_gated_delta.py::test_a_sampler_s_states_give_the_bits_of_whole_sequences[cpu-odd]",
        "test_linear.py::test_swiglu_equals_autograds[cpu-24]",
    ) as process:
        yield process
        process.kill()


@pytest.mark.usefixtures("quick_interpreter_run")
@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles(capability):
    x, fc1, fc2, counts, probs = make_block([2, 3], "cpu", hidden=512, width=512)
    with compiling(capability) as kernels:
        weighted_swiglu(grouped_linear(x, fc1, counts, NUMERICS["nvfp4-rl"]), probs).sum().backward()
        quantize(x, MXFP8()).dequantize()
        row_amax(x)
        operators.sort_by_expert(counts[None], probs[None, :2], 4)
        sampled_block(x, [quantize_experts(one, WEIGHTS) for one in (fc1, fc2)], counts, probs, TOKENS)
        biggest = job_for(2**20, 1, x.device)
    check(kernels, capability)
    assert {kernel.name for kernel in kernels.values()} == launched(
        set(KERNELS.glob("*.py")) - BITWISE - DELTA - PACKED
    )
    # Tensor cores add 16 terms at a time. Which 16 depends on how many neighbours a thread holds.
    used = {"_narrow_product", "_wide_product"} if biggest == "wide" else {"_narrow_product"}
    products = [kernel.asm["ttgir"] for kernel in kernels.values() if kernel.name in used]
    assert len({(re.findall(r"kWidth = (\d+)", code) or ["2"])[0] for code in products}) == 1


@pytest.mark.parametrize(
    "capability",
    [pytest.param(c, marks=pytest.mark.slow if c == 80 else pytest.mark.long) for c in SHARED_MEMORY],
)
def test_every_kernel_of_bitwise_mode_compiles(capability):
    x, logits = torch.zeros(8, 8, 128).bfloat16(), torch.zeros(8, 128, requires_grad=True)
    tokens, spans = torch.zeros(8).long(), torch.zeros(1, 4).int()
    with compiling(capability) as kernels:
        for rows, width in ((1, 1), (1, 512), (256, 512)):
            dense.linear(x.new_zeros(rows, 512), x.new_zeros(width, 512), x.new_zeros(width))
        bitwise.head_product(x, x.new_zeros(8, 128, 512).mT)
        dense.rms_norm(x, x[0, 0], 1e-6)
        bitwise.add_and_norm(x[0], x[0], x[0, 0], 1e-6, False)
        bitwise.gated_norm(x, x, x[0, 0], 1e-6)
        rotary.rotate(x, x[:, :1], x[0], tokens, True)
        bitwise.rotate(x, x[:, :1], x[0, 0], x[0, 0], 1e-6, False, x[0], tokens, False, False)
        for queries, slots in ((8, None), (8, spans), (1, spans)):
            sequences = attention.Sequences(spans, queries, slots=slots)
            attention.attend(x[:queries], x[:, :1], x[:, :1], sequences, 0.1)
        latent = x.new_zeros(8, 8, 576)
        attention.attend(
            latent, latent[:, :1], latent[:, :1, :512], attention.Sequences(spans, 8, slots=spans), 0.1
        )
        router.route(logits, router.Routing(8, True))
        router.route(logits, router.Routing(8, True, True, 2.5, 4, 2), logits[0])
        token_logprobs(logits, tokens).sum().backward()
    check(kernels, capability)
    assert {kernel.name for kernel in kernels.values()} == launched(BITWISE)


@pytest.mark.parametrize(
    "capability",
    [pytest.param(c, marks=pytest.mark.long if c in (90, 100) else pytest.mark.slow) for c in SHARED_MEMORY],
)
def test_the_kernels_of_qwen3_next_compile_once_for_all_batches(capability):
    """At the published model's widths."""
    zeros = partial(torch.zeros, dtype=torch.bfloat16)
    weights, heads = DeltaWeights(zeros(8192, 1, 4), torch.zeros(32), zeros(32)), DeltaHeads(128, 128, 2)

    def layer(rows, count, cached):
        spans = torch.zeros(count, 4).int()
        states = States(zeros(2, 8192, 3), torch.zeros(2, 32, 128, 128), state_lines(spans[:, 0]))
        sequences = attention.Sequences(spans, rows // count, 1 if cached else count)
        batch = Batch(None, rows, sequences, None, states=(lambda *_: states) if cached else None)
        x, _, write, forget = heads.by_kind(zeros(rows, 12288), zeros(rows, 64))
        gated_delta(x, write, forget, weights, heads, batch, 0)

    with compiling(capability) as kernels:
        for cached in (False, True):
            layer(6, 2, cached)
        first = set(kernels)
        for rows, count, cached in product((16, 48), (1, 16), (False, True)):
            layer(rows, count, cached)
        layer(1, 1, True)
        assert set(kernels) == first and {kernel.name for kernel in kernels.values()} == launched(DELTA)
        x, spans = zeros(8, 16, 256), torch.zeros(1, 4).int()
        bitwise.add_and_norm(*zeros(2, 8, 2048), zeros(2048), 1e-6, True)
        bitwise.rotate(x, x[:, :2], *x[0, :2], 1e-6, True, zeros(8, 64), spans[0].long(), False, False)
        for queries, slots in ((8, None), (8, spans), (1, spans)):
            attention.attend(
                x[:queries], x[:, :2], x[:, :2], attention.Sequences(spans, queries, slots=slots), 0.1
            )
    check(kernels, capability)


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        pytest.param(name, c, marks=pytest.mark.long if (name, c) == ("k8v4", 90) else pytest.mark.slow)
        for name in CACHE_FORMATS
        for c in SHARED_MEMORY
    ],
)
def test_attention_to_a_quantized_cache_compiles(name, capability):
    fmt, x, spans = CACHE_FORMATS[name], torch.zeros(8, 8, 128).bfloat16(), torch.zeros(1, 4).int()
    with compiling(capability) as kernels:
        rows = pack(*spread(x, x[:, :1]), x[:, :1], fmt)
        pack(x, x[:, :1], x[:, :1], fmt, Slots(rows, torch.arange(8)))
        for queries, slots in ((8, None), (8, spans), (1, spans)):
            attention.attend_packed(
                x[:queries], rows, fmt, attention.Sequences(spans, queries, slots=slots), 0.1
            )
    check(kernels, capability)
    assert {kernel.name for kernel in kernels.values()} >= launched(PACKED) | {"_merge_splits"}


@pytest.mark.parametrize(
    ("fmt", "capability"),
    [
        pytest.param(
            fmt,
            capability,
            id=f"{name_of(fmt)}-{capability}",
            marks=pytest.mark.long if (name_of(fmt), capability) == FAST_ERROR else pytest.mark.slow,
        )
        for fmt in FORMATS
        for capability in (90, 100, 103)
    ],
)
def test_no_format_s_quantizer_has_a_fused_sum(fmt, capability):
    with compiling(capability) as kernels:
        quantize(torch.zeros(5, 512).bfloat16(), fmt)
    check(kernels, capability)


@triton.jit
def square_and_add(x, PACKED: tl.constexpr):
    value = tl.load(x)
    if PACKED:
        square = tl.inline_asm_elementwise("mul.rn.f32x2 $0, $1, $1;", "=l,l", [value], tl.int64, True, 1)
        value = tl.inline_asm_elementwise(
            "add.rn.f32x2 $0, $1, $2;", "=l,l,l", [square, value], tl.int64, True, 1
        )
    else:
        value = value * value + value
    tl.store(x, value)


@pytest.mark.parametrize(("packed", "fusion"), [(False, False), (False, True), (True, False)])
def test_a_fused_sum_is_found_even_where_fusion_is_turned_off(packed, fusion):
    x = torch.zeros(1, dtype=torch.int64 if packed else torch.float32)
    with compiling(100) as kernels:
        square_and_add[(1,)](x, packed, enable_fp_fusion=fusion)
    assert [bool(unasked_fusions(kernel)) for kernel in kernels.values()] == [packed or fusion]


def test_a_table_of_addresses_is_kept_while_its_matrix_lives():
    from megatron_nvfp4.numerics.kernels.gpu.memory import kept_table

    matrix = torch.zeros(2, 2)
    table = weakref.ref(kept_table((48, 16), matrix, 16, 4, None))
    assert kept_table((48, 16), matrix, 16, 4, None) is table() and table().tolist() == [2, 0]
    assert kept_table((80, 16), matrix, 16, 4, None).tolist() == [4, 0]
    del matrix
    assert table() is None


def test_token_counts_cause_no_recompiling():
    def forward_and_backward(routing):
        x, fc1, _, counts, _ = make_block(routing, "cpu", hidden=512, width=256)
        grouped_linear(x, fc1, counts, NUMERICS["nvfp4-rl"]).sum().backward()

    with compiling(90) as kernels:
        forward_and_backward([2, 3])
        first = set(kernels)
        for routing in ([1, 0], [0, 0], [16, 16], [100, 1], [0, 1325]):
            forward_and_backward(routing)
    assert set(kernels) == first


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("numerics", NUMERICS.values(), ids=NUMERICS)
def test_every_recipe_compiles_once(numerics, capability):
    with compiling(capability) as kernels:
        train(numerics, [2, 3])
        first = set(kernels)
        for routing in ([1, 0], [16, 16], [0, 1325]):
            train(numerics, routing)
    check(kernels, capability)
    assert set(kernels) == first


@pytest.mark.long
def test_kernels_in_the_interpreter(quick_interpreter_run):
    assert_passes(quick_interpreter_run)


@pytest.mark.slow
def test_everything_in_the_interpreter():
    selection = "not threads and not published and not refused"
    files = "test_quantize.py", "test_linear.py", "test_routing.py", "test_bitwise.py", "test_kv_cache.py"
    assert_passes(interpret(*files, "test_gated_delta.py", "-k", selection))
