"""`train` with `bitwise`, against a real SGLang server on the CPU."""

import json

import pytest
import torch

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.numerics import token_logprobs
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from megatron_nvfp4.targets.settings import Request
from megatron_nvfp4.targets.sglang import ROUTES_FLAG
from tests.interop.sglang_server import KEY, SGLangServer
from tests.support.models import YARN, layout, megatron_model, save_hugging_face_model
from tests.support.runs import train

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]
slow = pytest.mark.slow
# On up to four CPU ranks, SGLang pads narrower experts, and fewer key heads than ranks.
UNPADDED = {"moe_intermediate_size": 128, "num_key_value_heads": 4}
DEEPSEEK = UNPADDED | {"num_nextn_predict_layers": 0}
CHANGES = {
    "qwen3_moe": UNPADDED | {"rope_parameters": YARN, "max_position_embeddings": 256},
    "qwen2_moe": {"mlp_only_layers": []},  # SGLang gives every layer experts, whatever the config says
    **dict.fromkeys(["glm4_moe", "glm4_moe_lite", "deepseek_v2", "deepseek_v3"], DEEPSEEK),
}


def start(folder, family, recipe, *flags, bitwise=True, ranks=1):
    weights = save_hugging_face_model(folder / "bf16", family, vocab_size=259, **CHANGES.get(family, {}))
    export_checkpoint(weights, folder / "export", recipe)
    shapes = describe_model(weights)
    options = {"plugin": True, "bitwise": bitwise, "engine_gpus": ranks, "folder": folder}
    settings = emit("sglang", Request(plan=plan_model(recipe, shapes), shapes=shapes, **options))
    for name, text in settings.files.items():
        (folder / name).write_text(text)
    return SGLangServer(folder / "export", folder, *settings.args, *flags, **settings.env)


def run(folder, server, recipe, *more):
    engine = "engine.kind=sglang", f"engine.urls={json.dumps([server.wait().url])}"
    fixed = "bitwise=auto optimizer.lr=1e-2 rollout.temperature=0.7 rollout.max_new_tokens=12 steps=3"
    return train(
        folder / "run", f"model={folder / 'bf16'}", f"recipe={recipe}", *engine, *fixed.split(), *more
    )


@torch.no_grad()
def check_a_mixed_batch(folder, server, recipe):
    """Prompts that are prefilled in chunks, or found in the cache, each with its own temperature."""
    long = torch.randint(259, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts, temperatures = [long, long[:3], long[:97]], [1.3, 1.0, 0.6]
    sampling = [{"temperature": one, "max_new_tokens": 4, "ignore_eos": True} for one in temperatures]
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    answers = [answer["meta_info"] for _ in range(2) for answer in server.wait().post("generate", body)]
    # Under data-parallel attention, a repeated prompt may go to the other cache.
    assert max(answer["cached_tokens"] for answer in answers) > 64
    with layout():
        [model] = megatron_model(read_model_config(folder / "bf16"), weights=folder / "bf16")
        apply_recipe(model, recipe, bitwise=True, quiet=True)
        for prompt, temperature, answer in zip(prompts * 2, temperatures * 2, answers, strict=True):
            theirs, drawn, _ = zip(*answer["output_token_logprobs"], strict=True)
            logits = model(torch.tensor([[*prompt, *drawn[:-1]]]), None, None)[0, -len(drawn) :]
            assert token_logprobs(logits, torch.tensor(drawn), temperature).tolist() == list(theirs)


@pytest.mark.parametrize(
    ("family", "recipe", "ranks", "flags"),
    [
        ("qwen3_moe", "nvfp4-rl", 1, ""),
        ("deepseek_v3", "nvfp4-rl", 2, ""),
        ("qwen2_moe", "mxfp8", 2, "--attn-dp-size 2"),
        pytest.param("qwen3_moe", "nvfp4-rl", 4, "", marks=slow),
        pytest.param("deepseek_v2", "nvfp4-rl", 4, "--attn-dp-size 2", marks=slow),
        pytest.param("glm4_moe", "nvfp4-rl", 2, "", marks=slow),
        pytest.param("glm4_moe_lite", "nvfp4-rl", 1, "", marks=slow),
        pytest.param("mixtral", "bf16", 2, "", marks=slow),
        pytest.param("granitemoe", "nvfp4-w4a16", 2, "", marks=slow),
    ],
)
def test_no_token_differs(tmp_path, monkeypatch, family, recipe, ranks, flags):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    more = ROUTES_FLAG, "--chunked-prefill-size", "48", *flags.split()
    with start(tmp_path, family, recipe, *more, ranks=ranks) as server:
        check_a_mixed_batch(tmp_path, server, recipe)
        metrics = run(
            tmp_path,
            server,
            recipe,
            f"rollout.replay_routing={family == 'qwen3_moe'}",
            f"engine.colocate={family == 'qwen2_moe'}",
        )
    assert [(line["logprob_gap"], line["kl"]) for line in metrics] == [(0.0, 0.0)] * 3
    assert all(line["grad_norm"] for line in metrics)


@slow
def test_a_server_without_its_half_is_refused_unless_the_run_says_auto(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "megatron_nvfp4")
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with start(tmp_path, "qwen3_moe", "nvfp4-rl", bitwise=False) as server:
        with pytest.raises(InputError, match="The trainer is in bitwise mode, and SGLang"):
            run(tmp_path, server, "nvfp4-rl", "bitwise=true")
        assert all(line["logprob_gap"] > 0 for line in run(tmp_path, server, "nvfp4-rl"))
    assert "was started without it" in caplog.text
    assert load_run_config(tmp_path / "run" / "run.yaml").bitwise is False


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_a_quantized_cache(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("extends: nvfp4-rl-kv4\nrules: [{layers: 1, modules: kv_cache, precision: bf16}]")
    with start(tmp_path, "qwen3_moe", recipe, "--chunked-prefill-size", "48", ranks=ranks) as server:
        check_a_mixed_batch(tmp_path, server, recipe)
        for check in ("digest", "probe"):
            with pytest.raises(InputError, match="computes kv_cache of layer 0 with keys in MXFP8"):
                run(
                    tmp_path / check,
                    server,
                    "nvfp4-rl",
                    f"model={tmp_path / 'bf16'}",
                    f"engine.check={check}",
                )
        metrics = run(tmp_path, server, recipe)
    assert [(line["logprob_gap"], line["kl"]) for line in metrics] == [(0.0, 0.0)] * 3
    assert all(line["grad_norm"] for line in metrics)
