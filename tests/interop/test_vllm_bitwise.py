"""vLLM's own model in bitwise mode gives the trainer's logits. tests/gpu has a whole server."""

import json
import subprocess
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.models import describe_model, read_model_config
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.limits import BITWISE_FAMILIES_IN_VLLM
from megatron_nvfp4.targets.settings import Request
from tests.interop.environments import HERE, readers_python, variables
from tests.support.models import FAMILIES, layout, megatron_model, save_hugging_face_model

pytestmark = [pytest.mark.interop, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}  # the only size that vLLM takes on a CPU
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "VLLM_TARGET_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
ON_CPU |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


@pytest.mark.parametrize("ranks", [1, 2])
@torch.no_grad()
def test_prefills_and_decoding_give_the_trainer_s_logits(tmp_path, ranks):
    tokens, models, expected = torch.randint(131, (2, 40), generator=torch.Generator().manual_seed(0)), {}, {}
    for family in (family for family in BITWISE_FAMILIES_IN_VLLM if family in FAMILIES):
        is_latent = "kv_lora_rank" in FAMILIES[family]
        weights = save_hugging_face_model(tmp_path / family, family, **LATENT if is_latent else {})
        export = tmp_path / f"{family}-export"
        options = {"plugin": True, "bitwise": True, "engine_gpus": ranks}
        plan = export_checkpoint(weights, export, "nvfp4-rl")
        settings = emit("vllm", Request(plan=plan, shapes=describe_model(weights), **options))
        models[family] = ["--model", str(export), "--skip-tokenizer-init", *settings.args]
        models[family] += ["--attention-backend", "CPU_MLA"] * is_latent
        with layout():
            [model] = megatron_model(read_model_config(weights), weights=weights)
            apply_recipe(model, "nvfp4-rl", bitwise=True, quiet=True)
            expected[family] = model(tokens, None, None)
    (tmp_path / "request.json").write_text(json.dumps({"tokens": tokens.tolist(), "models": models}))

    environment = variables(**ON_CPU, **settings.env)
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            command = [readers_python(), "-P", HERE / "vllm_bitwise.py", tmp_path, str(rank)]
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(processes[-1].kill)
        assert [process.wait(900) for process in processes] == [0] * ranks
    found = load_file(tmp_path / "logits.safetensors")
    assert {family: found[family].equal(logits) for family, logits in expected.items()} == dict.fromkeys(
        models, True
    )


def test_experts_in_a_layer_that_the_config_makes_dense_are_refused(tmp_path):
    """vLLM ignores mlp_layer_types."""
    weights = save_hugging_face_model(tmp_path / "model", "glm4_moe")
    config = read_model_config(weights)
    config["mlp_layer_types"] = ["dense"] * config["num_hidden_layers"]
    (weights / "config.json").write_text(json.dumps(config))
    flags = ["--model", str(weights), "--skip-tokenizer-init", "--quantization", "megatron_nvfp4"]
    (tmp_path / "request.json").write_text(json.dumps({"models": {"glm4_moe": flags}}))
    command = [readers_python(), "-P", HERE / "vllm_bitwise.py", tmp_path, "0"]
    done = subprocess.run(command, env=variables(**ON_CPU), capture_output=True, text=True)
    assert "The engine builds experts in layer" in done.stderr, done.stderr[-3000:]
