"""Our requests and exports against vLLM's own Python code. Neither its engine nor NCCL runs here."""

import json
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest
import torch
from safetensors.torch import load_file

from megatron_nvfp4 import RunError, apply_recipe
from megatron_nvfp4.engines.vllm import engine as vllm
from megatron_nvfp4.models import describe_model, read_model_config
from megatron_nvfp4.models.planning import precision_of
from megatron_nvfp4.numerics.quantizer import quantize_experts
from megatron_nvfp4.numerics.routing import routed_experts
from megatron_nvfp4.sync import VLLMEngine, WeightSync, export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.settings import Request
from megatron_nvfp4.trainer.shards import local_shards
from tests.interop.environments import HERE, readers_python, variables
from tests.support.models import config_of, layout, megatron_model, save_hugging_face_model
from tests.sync.cases import as_bytes, assert_same, nudge, random_tensors, save, tensors_in, write_recipe

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]

ASK_MATCHER = """
import json, sys
from vllm.model_executor.layers.quantization import modelopt
answers = []
for kind, declared, modules in json.load(sys.stdin):
    config = getattr(modelopt, kind).from_config(declared)
    config.packed_modules_mapping = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]
    }
    answers.append([config.kv_cache_quant_algo, [name for name in modules if config.is_layer_excluded(name)]])
print(json.dumps(answers))
"""


def environment():
    return variables(CUDA_VISIBLE_DEVICES="", VLLM_NO_USAGE_STATS="1")


@contextmanager
def serving(script, arguments, **more_variables):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [readers_python(), "-P", HERE / script, str(listener.fileno()), *arguments]
        settings = environment() | {"GLOO_SOCKET_IFNAME": "lo"} | more_variables
        with subprocess.Popen(command, pass_fds=[listener.fileno()], env=settings) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.kill()


@pytest.fixture
def url(tmp_path, monkeypatch):
    class ThroughFiles:
        unique_id = bytes(range(128))
        __init__ = join = abort = lambda *_: None

        def broadcast(self, data):
            (tmp_path / "partial").write_bytes(data.numpy().tobytes())
            (tmp_path / "partial").rename(tmp_path / "broadcast")

    monkeypatch.setattr(vllm, "Communicator", ThroughFiles)
    with serving("vllm_without_model.py", [tmp_path]) as address:
        yield address


def test_vllm_unpacks_the_exports_bytes_and_is_published_only_after_the_probe(url, tmp_path):
    def state():
        return [
            httpx.get(f"{url}/{route}", trust_env=False).json().popitem()[1]
            for route in ("is_paused", "weight_info")
        ]

    weights = save_hugging_face_model(tmp_path / "weights", "qwen2_moe", head_dim=6)  # biases of 24 bytes
    export_checkpoint(weights, tmp_path / "export", "nvfp4-rl-vllm")
    (tmp_path / "config.json").write_bytes((weights / "config.json").read_bytes())
    with layout():
        chunks = megatron_model(read_model_config(weights), weights=weights)
        plan = apply_recipe(chunks, "nvfp4-rl-vllm", quiet=True)
        engine = VLLMEngine(url, timeout=60, start_timeout=300)
        with WeightSync(chunks, plan, [engine], weights, bucket_bytes=50_000) as sync:
            (tmp_path / "loses_the_head").touch()
            with pytest.raises(RunError, match="nats from the trainer's"):
                sync.update()
            assert state() == [True, "default"]

            (tmp_path / "loses_the_head").unlink()
            httpx.post(f"{url}/start_weight_update", trust_env=False)  # as a sender that died leaves it
            result = sync.update()
    assert (result.checks, state()) == (("probe",), [False, "1"]) and 0 < result.probe_gap < 0.2
    received = load_file(tmp_path / "received.safetensors")
    assert_same(as_bytes(received), as_bytes(tensors_in(tmp_path / "export")))


def test_vllms_model_loads_an_export_through_the_plugin_and_takes_updates(tmp_path):
    weights = save_hugging_face_model(tmp_path / "weights", "qwen3_moe")
    plan = export_checkpoint(weights, tmp_path / "export", "nvfp4-rl")
    settings = emit("vllm", Request(plan=plan, shapes=describe_model(weights), plugin=True))
    x, probs = torch.randn(5, 64).bfloat16(), torch.rand(5, 2)
    chosen = torch.rand(5, 4).argsort(1)[:, :2]
    question = {"layer": 0, "x": x.tolist(), "probs": probs.tolist(), "chosen": chosen.tolist()}

    def by_the_trainer_s_weights():
        shards = {
            one.weight.role: one
            for one in local_shards(chunks, describe_model(weights))
            if one.weight.layer == 0
        }
        numerics = plan.precision(0, "routed_experts.fc1").numerics
        stacks = (quantize_experts(shards[f"routed_experts.fc{n}"].tensors, numerics.weights) for n in (1, 2))
        return routed_experts(x, chosen, probs, *stacks, *[numerics.activations] * 2).tolist()

    flags = ["--model", tmp_path / "export", "--skip-tokenizer-init", "--enforce-eager", *settings.args]
    with serving("vllm_with_plugin.py", flags, VLLM_TARGET_DEVICE="cpu") as url, layout():
        chunks = megatron_model(read_model_config(weights), weights=weights)
        engine = VLLMEngine(url, check="digest", timeout=120, start_timeout=240)
        with WeightSync(chunks, plan, [engine], weights) as sync:
            answers = [httpx.post(f"{url}/experts", json=question, timeout=120, trust_env=False).json()]
            assert answers[0] == [by_the_trainer_s_weights(), False, "default"]
            for step in (1, 2):
                nudge(chunks, 0.1, seed=step)
                assert sync.update().in_full == (step == 1,)
                answers.append(httpx.post(f"{url}/experts", json=question, trust_env=False).json())
                assert answers[-1] == [by_the_trainer_s_weights(), False, str(step)]
                assert answers[-1][0] != answers[-2][0]


def test_vllms_matcher_spares_exactly_the_plans_bf16_modules(tmp_path):
    config = config_of("qwen2_moe", num_hidden_layers=22)
    source, shapes = save(tmp_path / "model", config, random_tensors(config)), describe_model(config)
    modules = list(dict.fromkeys(linear.engine_name for linear in shapes.linears))
    questions, expected = [], []
    for base, kind in [("nvfp4-rl", "NvFp4"), ("nvfp4-w4a16", "NvFp4"), ("mxfp8", "MxFp8")]:
        recipe = write_recipe(tmp_path, f"extends: {base}\nrules: [{{layers: 1, precision: bf16}}]")
        plan = export_checkpoint(source, tmp_path / base, recipe)
        spared = {linear.engine_name for linear in shapes.linears if not precision_of(plan, linear).quantized}
        assert "model.layers.1.mlp.experts" in spared and "model.layers.12.mlp.experts" not in spared
        written = [
            json.loads((tmp_path / base / name).read_text())
            for name in ("config.json", "hf_quant_config.json")
        ]
        for declared in (written[0]["quantization_config"], written[1]):
            questions.append((f"ModelOpt{kind}Config", declared, modules))
            expected.append([None, [name for name in modules if name in spared]])
    asked = subprocess.run(
        [readers_python(), "-c", ASK_MATCHER],
        input=json.dumps(questions),
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert asked.returncode == 0, asked.stderr
    assert json.loads(asked.stdout.splitlines()[-1]) == expected
