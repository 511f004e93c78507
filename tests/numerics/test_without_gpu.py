"""What can be known about the GPU's kernels without one."""

import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from megatron_nvfp4.numerics import MXFP8, operators, quantize, token_logprobs
from megatron_nvfp4.numerics.bitwise import attention, dense, rotary, router
from megatron_nvfp4.numerics.experts import expert_block, weighted_swiglu
from megatron_nvfp4.numerics.linear import grouped_linear
from megatron_nvfp4.numerics.quantizer import row_amax
from tests.numerics.cases import NUMERICS, make_block

pytest.importorskip("triton")
from tests.numerics.offline_gpu import compiling

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "megatron_nvfp4/numerics/kernels/gpu"
BITWISE = {KERNELS / f"{name}.py" for name in ("attention", "dense_product", "log_softmax", "rowwise")}
# Bytes of shared memory for one block; for sm_80, the least that sm_86 and sm_89 offer too.
SHARED_MEMORY = {80: 101376, 90: 232448, 100: 232448}


def train(numerics, routing):
    x, fc1, fc2, counts, probs = make_block(routing, "cpu", hidden=512, width=512)
    expert_block(x, fc1, fc2, counts, probs, numerics, numerics).sum().backward()


def check(kernels, capability):
    for kernel in kernels.values():
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
        if kernel.name.startswith("_widen"):
            assert not re.search(r"\.ftz|fma\.rn\.f32", kernel.asm["ptx"]), kernel.name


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
        "test_linear.py::test_swiglu_equals_autograds[cpu-24]",
    ) as process:
        yield process
        process.kill()


@pytest.mark.usefixtures("quick_interpreter_run")
@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles(capability):
    x, fc1, _, counts, probs = make_block([2, 3], "cpu", hidden=512, width=256)
    with compiling(capability) as kernels:
        weighted_swiglu(grouped_linear(x, fc1, counts, NUMERICS["nvfp4-rl"]), probs).sum().backward()
        quantize(x, MXFP8()).dequantize()
        row_amax(x)
        operators.add_rows(x, operators.sort_by_expert(counts[None], probs[None, :2], 4)[3])
    check(kernels, capability)
    assert {kernel.name for kernel in kernels.values()} == launched(set(KERNELS.glob("*.py")) - BITWISE)


@pytest.mark.parametrize(
    "capability",
    [pytest.param(c, marks=pytest.mark.long if c == 90 else pytest.mark.slow) for c in SHARED_MEMORY],
)
def test_every_kernel_of_bitwise_mode_compiles(capability):
    x, logits = torch.zeros(8, 8, 128).bfloat16(), torch.zeros(8, 128, requires_grad=True)
    tokens, spans = torch.zeros(8).long(), torch.zeros(1, 4).int()
    with compiling(capability) as kernels:
        for rows, width in ((1, 1), (1, 512), (256, 512)):
            dense.linear(x.new_zeros(rows, 512), x.new_zeros(width, 512), x.new_zeros(width))
        rotary.rotate(dense.rms_norm(x, x[0, 0], 1e-6), x[0], tokens)
        for slots in (None, spans):
            attention.attend(x, x[:, :1], x[:, :1], attention.Sequences(spans, 8, slots=slots), 0.1)
        router.expert_probs(logits, router.top_experts(logits, 8), True)
        token_logprobs(logits, tokens).sum().backward()
    check(kernels, capability)
    assert {kernel.name for kernel in kernels.values()} == launched(BITWISE)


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
    files = "test_quantize.py", "test_linear.py", "test_routing.py", "test_bitwise.py"
    assert_passes(interpret(*files, "-k", selection))
