"""`train` with `bitwise`, against a real SGLang server on the CPU."""

import json

import httpx
import pytest
import torch

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.models.planning import cache_bytes
from megatron_nvfp4.numerics import token_logprobs
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from megatron_nvfp4.targets.settings import Request
from megatron_nvfp4.targets.sglang import ROUTES_FLAG
from tests.interop.sglang_server import KEY, SGLangServer
from tests.interop.test_families import save_with_tower_and_processor
from tests.support.models import YARN, layout, megatron_model, save_hugging_face_model, with_long_memory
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
    **dict.fromkeys(["qwen3_next", "qwen3_5_moe_text"], UNPADDED),
}
# The default on a GPU, where it lets the scheduler run ahead. The layers then fill the cache of prefixes.
SNAPSHOTS = "--mamba-radix-cache-strategy extra_buffer --mamba-track-interval 64"


def start(folder, family, recipe, *flags, bitwise=True, ranks=1):
    weights = folder / "bf16"
    if family == "qwen3_5_moe":
        save_with_tower_and_processor(weights)
    else:
        save_hugging_face_model(weights, family, vocab_size=259, **CHANGES.get(family, {}))
    export_checkpoint(with_long_memory(weights), folder / "export", recipe)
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


def check_a_mixed_batch(folder, server, recipe):
    """Prompts that are prefilled in chunks, or found in the cache, each with its own temperature."""
    long = torch.randint(259, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts, temperatures = [long, long[:3], long[:97]], [1.3, 1.0, 0.6]
    sampling = [{"temperature": one, "max_new_tokens": 4, "ignore_eos": True} for one in temperatures]
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    answers = [answer["meta_info"] for _ in range(2) for answer in server.wait().post("generate", body)]
    # Under data-parallel attention, a repeated prompt may go to the other cache.
    assert max(answer["cached_tokens"] for answer in answers) > 64
    assert_the_trainer_agrees(folder, recipe, prompts * 2, temperatures * 2, answers)


@torch.no_grad()
def assert_the_trainer_agrees(folder, recipe, prompts, temperatures, answers):
    with layout():
        [model] = megatron_model(read_model_config(folder / "bf16"), weights=folder / "bf16")
        apply_recipe(model, recipe, bitwise=True, quiet=True)
        for prompt, temperature, answer in zip(prompts, temperatures, answers, strict=True):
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


def check_cached_states(folder, server, recipe):
    """Recurrent states that were left by a prefill, at a fork, and while decoding. Lines are used again."""
    tokens = torch.randint(256, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts, answers = [], []

    def ask(*batch, new=3):
        sampling = {"temperature": 1.0, "max_new_tokens": new, "ignore_eos": True}
        body = {"input_ids": batch, "sampling_params": sampling, "return_logprob": True}
        body["routed_dp_rank"] = 0  # under data-parallel attention, each rank has its own cache
        found = [answer["meta_info"] for answer in server.wait().post("generate", body)]
        prompts.extend(batch)
        answers.extend(found)
        return found

    def continued(prompt, answer):
        return [*prompt, *(token for _, token, _ in answer["output_token_logprobs"]), 7, 8]

    first, second, _ = ask(tokens[:215], tokens[240:], tokens[1:3], new=10)
    after_prefill, after_decoding = ask(continued(tokens[:215], first), continued(tokens[240:], second))
    assert after_prefill["cached_tokens"] >= 128 and after_decoding["cached_tokens"] >= 64
    for fork in (1, 2, 3):
        ask(tokens[:140] + [fork] * 70)
    ask(*(tokens[start : start + 1 + start % 5] for start in range(30)))
    assert_the_trainer_agrees(folder, recipe, prompts, [1.0] * len(prompts), answers)


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("qwen3_next", 2, SNAPSHOTS),
        pytest.param("qwen3_next", 1, "--enable-mixed-chunk", marks=slow),
        pytest.param("qwen3_5_moe_text", 2, f"{SNAPSHOTS} --attn-dp-size 2", marks=slow),
        pytest.param("qwen3_5_moe", 1, f"{SNAPSHOTS} --enable-mixed-chunk", marks=slow),
    ],
)
def test_gated_delta_layers(tmp_path, monkeypatch, family, ranks, flags):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    more = ROUTES_FLAG, "--chunked-prefill-size", "160", "--max-mamba-cache-size", "24", *flags.split()
    with start(tmp_path, family, "nvfp4-rl", *more, ranks=ranks) as server:
        check_cached_states(tmp_path, server, "nvfp4-rl")
        if family == "qwen3_5_moe":
            with pytest.raises(AssertionError, match="Bitwise mode does not cover images"):
                server.post("generate", {"input_ids": [1, 2], "image_data": "data:image/png;base64,AAAA"})
        colocated = family == "qwen3_5_moe_text"
        metrics = run(
            tmp_path, server, "nvfp4-rl", "rollout.replay_routing=true", f"engine.colocate={colocated}"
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
    monkeypatch.setenv("MEGATRON_NVFP4_TEST_CACHE_BYTES", str(free_bytes := 2**27))
    monkeypatch.setenv("SGLANG_EXPOSE_OWN_ENV_VARS", "1")
    flags = "--chunked-prefill-size", "48", "--max-total-tokens", str(free_bytes)
    with start(tmp_path, "qwen3_moe", recipe, *flags, ranks=ranks) as server:
        check_a_mixed_batch(tmp_path, server, recipe)
        [state] = httpx.get(f"{server.url}/server_info", trust_env=False).json()["internal_states"]
        shapes, memory = describe_model(tmp_path / "bf16"), state["memory_usage"]
        tokens = ranks * free_bytes // cache_bytes(plan_model(recipe, shapes), shapes)
        assert memory["token_capacity"] == tokens > ranks * free_bytes // cache_bytes(None, shapes)
        assert memory["kvcache"] == free_bytes / 2**30  # the size of the pool's tensors
        assert state["env_vars"]["SGLANG_FORCE_COARSE_WAR_BARRIER"] == "True"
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
