"""A real vLLM server with the plugin, under CUDA graphs and under its default, torch.compile."""

import os
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.engines.http import in_background
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.sync import VLLMEngine, WeightSync, export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.settings import Request
from megatron_nvfp4.trainer.ranks import megatron_ranks
from tests.gpu.jobs import Process, Training, places
from tests.interop.sglang_server import free_port
from tests.support.models import config_of, megatron_model, save_model_of
from tests.support.waiting import wait_until
from tests.sync.cases import save, tensors_in, write_recipe

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]

# The command that starts a server, with any flags that this machine needs.
VLLM = os.environ.get("MEGATRON_NVFP4_TEST_VLLM", f"{sys.executable} -m vllm.entrypoints.cli.main serve")
MODES = {"graphs": ["-cc.mode=0", "-cc.cudagraph_mode=FULL_DECODE_ONLY"], "compiled": []}
# torch.compile traces a dense linear, and takes the experts as one operator.
RECIPE = "extends: nvfp4-rl\nrules: [{layers: 0, modules: [attention.proj], precision: nvfp4}]"
SIZES = {"vocab_size": 256, "hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128}
SIZES["initializer_range"] = 0.04  # with larger weights, a rounding in one layer grows in the next
PROMPT = list(range(3, 250, 8))


@dataclass
class Served:
    folder: Path
    recipe: Path
    url: str
    cold_start: tuple = ()

    def post(self, route, body=None):
        answer = httpx.post(f"{self.url}/{route}", json=body, timeout=120, trust_env=False)
        assert answer.is_success, answer.text
        return answer

    def sample(self):
        """Greedy tokens, with their logprobs."""
        sampling = {"temperature": 0, "max_tokens": 8, "logprobs": 0, "ignore_eos": True, "detokenize": False}
        answer = self.post("inference/v1/generate", {"token_ids": PROMPT, "sampling_params": sampling})
        [choice] = answer.json()["choices"]
        return choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]]

    def reload(self, name):
        options = {"weights_path": str(self.folder / name)}
        self.post("collective_rpc", {"method": "reload_weights", "kwargs": options})
        return self.sample()


@pytest.fixture(scope="module", params=MODES)
def served(request, tmp_path_factory):
    """Started on the BF16 checkpoint `a`."""
    folder, port = tmp_path_factory.mktemp("vllm"), free_port()
    recipe, config = write_recipe(folder, RECIPE), config_of("qwen3_moe", **SIZES)
    weights = tensors_in(save_model_of(folder / "a", config))
    shapes = describe_model(folder / "a")
    settings = emit(
        "vllm", Request(plan=plan_model(recipe, shapes), shapes=shapes, plugin=True, folder=folder)
    )
    for name, text in settings.files.items():
        (folder / name).write_text(text)
    command = [*shlex.split(VLLM), "--model", folder / "a", "--host", "127.0.0.1", "--port", port]
    command += ["--skip-tokenizer-init", "--enable-sleep-mode", "--no-enable-prefix-caching"]
    command += ["--max-model-len", 256, "--max-num-seqs", 16, "--gpu-memory-utilization", 0.05]
    command += ["--kv-cache-memory-bytes", 2**30, *settings.args, *MODES[request.param]]
    variables = (
        settings.env | places("cuda", 1)[0] | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    )
    with Process(command, folder / "server.log", variables) as server:
        save(
            folder / "b",
            read_model_config(folder / "a"),
            {name: one.flip(0) for name, one in weights.items()},
        )
        for name in "ab":
            export_checkpoint(folder / name, folder / f"{name}.export", recipe)
        served = Served(folder, recipe, f"http://127.0.0.1:{port}")

        def healthy():
            assert server.poll() is None, server.output[-8000:]
            with suppress(httpx.HTTPError):
                return httpx.get(f"{served.url}/health", timeout=60, trust_env=False).is_success

        wait_until(healthy, 900, 0.5)
        served.cold_start = served.sample()
        yield served


def test_bf16_gives_what_its_export_gives(served):
    assert served.reload("b") == served.reload("b.export") != served.cold_start
    assert served.reload("a.export") == served.cold_start


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_wake(served, level):
    served.reload("a")
    served.post(f"sleep?level={level}")
    served.post("wake_up")
    assert (served.reload("a") if level == 2 else served.sample()) == served.cold_start


def trainer(served, name, recipe):
    weights = served.folder / name
    chunks = megatron_model(read_model_config(weights), weights=weights)
    return chunks, apply_recipe(chunks, recipe, quiet=True)


def test_the_weight_sync_keeps_requests(served):
    expected = served.reload("b")
    served.reload("a")
    with megatron_ranks(Parallelism(), seed=0):
        engines = [VLLMEngine(served.url, check="digest")]
        with WeightSync(*trainer(served, "b", served.recipe), engines, served.folder / "b") as sync:
            body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 200, "ignore_eos": True}}
            body["sampling_params"]["detokenize"] = False
            in_flight = in_background(lambda: served.post("inference/v1/generate", body))
            assert sync.update(keep_requests=True).checks == ("digest",)
    assert len(in_flight.result().json()["choices"][0]["token_ids"]) == 200
    assert served.sample() == expected


def test_train_samples_from_it(served, tmp_path):
    config = {
        "recipe": served.recipe,
        "model": served.folder / "a",
        "reward": "letters",
        "bitwise": False,
        "steps": 3,
        "sorting": {"warmup_steps": 0},
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 8, "temperature": 0.7},
        "engine": {"kind": "vllm", "urls": [served.url]},
        "tracking": {"tensorboard": False},
    }
    with Training(places("cuda", 1), config, tmp_path / "run") as run:
        metrics = run.metrics()
    print([line["logprob_gap"] for line in metrics])
    assert [line["sync_check"] for line in metrics] == ["digest"] * 3
    assert max(line["logprob_gap"] for line in metrics) < 0.1
