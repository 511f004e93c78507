"""No token's logprob differs between a trainer and a server that are laid out differently."""

import pytest

from megatron_nvfp4.sync import export_checkpoint
from tests.gpu.jobs import Training, places, start_server
from tests.support.models import YARN, config_of, save_model_of, with_long_memory

RECIPE = "nvfp4-rl"
SIZES = {
    "vocab_size": 256,
    "num_hidden_layers": 3,
    "initializer_range": 0.02,
    "max_position_embeddings": 4096,
}
SIZES |= {"hidden_size": 1024, "moe_intermediate_size": 768, "num_nextn_predict_layers": 0}
LONG_YARN = YARN | {"original_max_position_embeddings": 1024}
HEADS = {"head_dim": 128, "num_attention_heads": 16, "rope_parameters": LONG_YARN}
# DeepSeek-V3's widths.
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT |= {"rope_parameters": LONG_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
# Qwen3-Next's widths. The server's cache of prefixes and its CUDA graphs are on, as they are by default.
DELTA = {"head_dim": 256, "num_attention_heads": 8, "num_hidden_layers": 4, "linear_value_head_dim": 128}
DELTA |= {"linear_key_head_dim": 128, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
FEW_STATES = "--max-mamba-cache-size=128"  # or each rank takes half of the free memory for them
# GLM-4.7-Flash's widths. SGLang has a class of its own for that family, and serves Kimi with DeepSeek-V3's.
FLASH = {"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
FLASH |= {"num_attention_heads": 20, "num_key_value_heads": 20}
MIXTRAL = {"num_attention_heads": 8, "intermediate_size": 768}
# The family, its sizes, the trainer's ranks and layout, and the server's ranks and flags.
CASES = {
    "deepseek": ("deepseek_v3", LATENT, 4, {"tensor": 2, "context": 2, "expert": 4}, 4, []),
    "glm": ("glm4_moe", HEADS, 2, {"context": 2}, 2, ["--attn-dp-size=2"]),
    "glm_flash": ("glm4_moe_lite", FLASH, 1, {}, 1, []),
    "mixtral": ("mixtral", MIXTRAL, 2, {"tensor": 2, "expert_tensor": 2}, 1, []),
    "cache": ("qwen3_moe", HEADS, 2, {"context": 2}, 2, []),
    "qwen3_next": ("qwen3_next", DELTA, 4, {"tensor": 2, "context": 2, "expert": 4}, 2, [FEW_STATES]),
    "qwen3_5": ("qwen3_5_moe_text", DELTA, 2, {"expert": 2}, 2, [FEW_STATES, "--attn-dp-size=2"]),
}


def save_model(folder, family, sizes):
    return with_long_memory(save_model_of(folder, config_of(family, **SIZES | sizes)))


def run_config(device, model, url, engine):
    return {
        "recipe": RECIPE,
        "model": model,
        "reward": "letters",
        "steps": 3,
        # On a GPU, so long that a split of the keys has more than one block.
        "sorting": {"digits": 600 if device == "cuda" else 4},
        "rollout": {"prompts_per_step": 2, "max_new_tokens": 8, "temperature": 0.7},
        "engine": {"kind": engine, "urls": [url]},
        "optimizer": {"lr": 1e-3, "micro_batch_tokens": 4096},
        "checkpoints": {"save": False},
        "tracking": {"tensorboard": False},
    }


def assert_exact(steps):
    assert [(step["logprob_gap"], step["kl"]) for step in steps] == [(0, 0)] * 3
    # So each step sampled from other weights. By the last one, every response may have the full reward.
    assert all(step["grad_norm"] > 0 for step in steps[:-1])


@pytest.mark.parametrize("case", CASES)
def test_no_token_differs(device, has_te, tmp_path, case):
    family, sizes, trainers, parallel, servers, flags = CASES[case]
    recipe = "nvfp4-rl-kv4" if case == "cache" else RECIPE
    export_checkpoint(model := save_model(tmp_path / "model", family, sizes), tmp_path / "export", recipe)
    ranks = places(device, trainers + servers)
    with start_server(device, ranks[trainers:], tmp_path / "export", recipe, *flags, bitwise=True) as server:
        config = run_config(device, model, server.url, "sglang") | {"recipe": recipe, "parallel": parallel}
        with Training(ranks[:trainers], config, tmp_path / "run") as training:
            server.wait()
            assert_exact(training.metrics())
    assert [record["te"] for record in training.records()] == [has_te] * trainers
