"""`train` in bitwise mode against a whole vLLM server."""

import shlex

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


@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3_moe", HEADS), ("deepseek_v3", LATENT)], ids=["qwen", "deepseek"]
)
def test_no_token_differs(tmp_path, family, sizes):
    model, port, [place] = save_model(tmp_path / "model", family, sizes), free_port(), places("cuda", 1)
    plan = export_checkpoint(model, tmp_path / "export", RECIPE)
    settings = emit("vllm", Request(plan=plan, shapes=describe_model(model), plugin=True, bitwise=True))
    command = shlex.split(VLLM)
    command += ["--model", tmp_path / "export", "--host", "127.0.0.1", "--port", port, *settings.args]
    command += ["--skip-tokenizer-init", "--max-num-seqs", 32, "--max-num-batched-tokens", 512]
    command += ["--kv-cache-memory-bytes", 2**29, "--gpu-memory-utilization", 0.02]
    variables = settings.env | place | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    config = run_config("cuda", model, f"http://127.0.0.1:{port}", "vllm")
    with (
        Process(command, tmp_path / "vllm.log", variables) as server,
        Training([place], config, tmp_path / "run") as training,
    ):
        wait_until(lambda: server.poll() is not None or training.poll() is not None, 900, 0.5)
        assert server.poll() is None, server.output[-6000:]
        assert_exact(training.metrics())
