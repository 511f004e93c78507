"""`train` with `bitwise`, against a real SGLang server on the CPU."""

import json

import pytest
import torch

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.numerics import token_logprobs
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from megatron_nvfp4.targets.settings import Request
from megatron_nvfp4.targets.sglang import ROUTES_FLAG
from tests.interop.sglang_server import KEY, SGLangServer
from tests.support.models import layout, megatron_model, save_hugging_face_model
from tests.support.runs import train

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]
slow = pytest.mark.slow


def start(folder, family, recipe, *flags, bitwise=True):
    # SGLang gives every layer of a Qwen MoE experts, whatever the config says.
    weights = save_hugging_face_model(folder / "bf16", family, vocab_size=259, mlp_only_layers=[])
    export_checkpoint(weights, folder / "export", recipe)
    shapes = describe_model(weights)
    request = Request(plan=plan_model(recipe, shapes), shapes=shapes, plugin=True, bitwise=bitwise)
    settings = emit("sglang", request)
    return SGLangServer(folder / "export", folder, *settings.args, *flags, **settings.env)


def run(folder, server, recipe, *more):
    engine = "engine.kind=sglang", f"engine.urls={json.dumps([server.wait().url])}"
    fixed = "bitwise=true optimizer.lr=1e-2 rollout.temperature=0.7 rollout.max_new_tokens=12 steps=3"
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
    assert answers[3]["cached_tokens"] > 64
    with layout():
        [model] = megatron_model(read_model_config(folder / "bf16"), weights=folder / "bf16")
        apply_recipe(model, recipe, bitwise=True, quiet=True)
        for prompt, temperature, answer in zip(prompts * 2, temperatures * 2, answers, strict=True):
            theirs, drawn, _ = zip(*answer["output_token_logprobs"], strict=True)
            logits = model(torch.tensor([[*prompt, *drawn[:-1]]]), None, None)[0, -len(drawn) :]
            assert token_logprobs(logits, torch.tensor(drawn), temperature).tolist() == list(theirs)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3_moe", "nvfp4-rl"),
        ("qwen2_moe", "mxfp8"),
        ("granitemoe", "nvfp4-w4a16"),
        pytest.param("qwen2_moe", "nvfp4-rl", marks=slow),
        pytest.param("granitemoe", "bf16", marks=slow),
    ],
)
def test_no_token_differs(tmp_path, monkeypatch, family, recipe):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with start(tmp_path, family, recipe, ROUTES_FLAG, "--chunked-prefill-size", "48") as server:
        check_a_mixed_batch(tmp_path, server, recipe)
        metrics = run(tmp_path, server, recipe, f"rollout.replay_routing={family == 'qwen3_moe'}")
    assert [(line["logprob_gap"], line["kl"]) for line in metrics] == [(0.0, 0.0)] * 3
    assert all(line["grad_norm"] for line in metrics)


@slow
def test_a_server_without_its_half_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with (
        start(tmp_path, "qwen3_moe", "nvfp4-rl", bitwise=False) as server,
        pytest.raises(InputError, match="The trainer is in bitwise mode, and SGLang"),
    ):
        run(tmp_path, server, "nvfp4-rl")
