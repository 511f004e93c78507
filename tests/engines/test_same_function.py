"""A server with the trainer's bytes is still refused if its config or flags make another policy of them."""

import json

import pytest

from megatron_nvfp4 import InputError
from megatron_nvfp4.checkpoints.writer import describing_files
from megatron_nvfp4.engines.same_function import require_same_function
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.sampler.skeleton import transformers_config
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from tests.support.models import FAMILIES, config_of, layout, megatron_model
from tests.support.stand_in_server import stand_in_server

QWEN = {key: value for key, value in config_of("qwen3_moe").items() if not key.startswith("rope")}
QWEN |= {"rope_theta": 1e6}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def compare(ours, theirs, overrides=None):
    require_same_function("The server", describe_model(ours), theirs, overrides or {})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_theta": 1e4}, "rope_theta = 10000.0, and the trainer's 1000000.0"),
        ({"rope_scaling": YARN}, "rope_parameters"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rms_norm_eps": 1e-3}, "rms_norm_eps"),
        ({"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ({"norm_topk_prob": not QWEN.get("norm_topk_prob")}, "norm_topk_prob"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True, "sliding_window": 8}, "sliding_window"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
    ],
)
def test_a_difference_is_named_in_the_file_and_in_an_override(change, named):
    for theirs, overrides in ((QWEN | change, {}), (QWEN, change)):
        with pytest.raises(InputError, match=f"another function.*{named}"):
            compare(QWEN, theirs, overrides)


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("granitemoe", "logits_scaling"),
        ("granitemoe", "attention_multiplier"),
        ("deepseek_v3", "routed_scaling_factor"),
    ],
)
def test_a_family_s_own_keys_count(family, key):
    with pytest.raises(InputError, match=key):
        compare(config_of(family), config_of(family) | {key: 0.37})


def test_other_spellings_and_keys_that_change_no_logit_pass():
    new = {key: value for key, value in QWEN.items() if key != "rope_theta"}
    compare(QWEN, new | {"rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000}})
    old = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    compare(QWEN | {"rope_scaling": old}, new | {"rope_parameters": YARN | {"rope_theta": 1e6}})
    compare(QWEN, QWEN | {"use_cache": False, "eos_token_id": 5, "max_position_embeddings": 99, "note": "x"})


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_has_the_function_of_its_source(family):
    shapes = describe_model(config_of(family))
    exported = json.loads(describing_files(plan_model("nvfp4-rl", shapes), shapes)["config.json"])
    compare(shapes.config, exported)
    if not shapes.family.config_section:
        compare(shapes.config, transformers_config(shapes).to_dict())


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"kv_cache_dtype": "fp8_e4m3"}, "--kv-cache-dtype fp8_e4m3"),
        ({"dtype": "float16"}, "--dtype"),
        ({"enable_hierarchical_cache": True}, "--hicache-storage-backend file"),
        ({"enable_lmcache": True}, "--enable-lmcache: it keeps"),
        ({"speculative_accept_threshold_acc": 0.8}, "another distribution"),
    ],
)
def test_sglang_s_flags_are_read_before_the_pause(settings, named):
    with layout(), stand_in_server(QWEN, "nvfp4-rl") as server:
        answer, more = server.answer, {"server_info": settings}
        more["hicache/storage-backend"] = {"hicache_storage_backend": "file"}
        server.answer = lambda route, body: answer(route, body) | more.get(route, {})
        with pytest.raises(InputError, match=named):
            WeightSync(megatron_model(QWEN), plan_model("nvfp4-rl", QWEN), [SGLangEngine(server.url)], QWEN)
        assert not server.paused
