"""`train` in bitwise mode against a whole vLLM server."""

import shlex
from contextlib import ExitStack

import pytest

from megatron_nvfp4.models import describe_model
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.settings import Request
from tests.gpu.jobs import Process, Training, places
from tests.gpu.test_bitwise import HEADS, LATENT, RECIPE, assert_exact, run_config, save_model
from tests.gpu.test_vllm import VLLM
from tests.interop.sglang_server import free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.gpu

# vLLM's other ways of adding up need a GPU for each rank.
NCCL_ALONE = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}


@pytest.mark.parametrize(
    ("family", "sizes", "servers"),
    [("qwen3_moe", HEADS, 2), ("deepseek_v3", LATENT, 1)],
    ids=["qwen", "deepseek"],
)
def test_no_token_differs(tmp_path, family, sizes, servers):
    """Each of the server's ranks is a process of its own, as on separate nodes."""
    model, port = save_model(tmp_path / "model", family, sizes), free_port()
    plan, shapes = export_checkpoint(model, tmp_path / "export", RECIPE), describe_model(model)
    settings = emit("vllm", Request(plan=plan, shapes=shapes, plugin=True, bitwise=True, engine_gpus=servers))
    command = shlex.split(VLLM)
    command += ["--model", tmp_path / "export", "--host", "127.0.0.1", "--port", port, *settings.args]
    command += ["--skip-tokenizer-init", "--max-num-seqs", 16, "--max-num-batched-tokens", 512]
    command += ["--kv-cache-memory-bytes", 2**29, "--gpu-memory-utilization", 0.02]
    command += ["--nnodes", servers, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    command += ["--disable-custom-all-reduce"]
    variables = settings.env | NCCL_ALONE | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    config = run_config("cuda", model, f"http://127.0.0.1:{port}", "vllm")
    trainer, *others = places("cuda", 1 + servers)
    with ExitStack() as stack:
        ranks = []
        for rank, place in enumerate(others):
            own = [*command, "--node-rank", rank, *["--headless"] * (rank > 0)]
            ranks.append(stack.enter_context(Process(own, tmp_path / f"vllm-{rank}.log", variables | place)))
        training = stack.enter_context(Training([trainer], config, tmp_path / "run"))
        wait_until(lambda: any(process.poll() is not None for process in (*ranks, training)), 900, 0.5)
        for process in ranks:
            assert process.poll() is None, process.output[-6000:]
        assert_exact(training.metrics())
