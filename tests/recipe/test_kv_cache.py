"""Only a rule that names the KV cache decides it."""

import pytest

from megatron_nvfp4 import InputError, load_recipe, register_rule
from megatron_nvfp4.checkpoints.record import refuse_other_recipe, write_record
from megatron_nvfp4.formats import MXFP8, NVFP4, CacheFormat
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.memory import MemoryModel, ServerLayout
from megatron_nvfp4.models.planning import cache_bytes
from megatron_nvfp4.recipe.loading import shipped_recipes
from tests.support.models import config_of

SHAPES = describe_model(config_of("qwen3_moe", head_dim=128))
FOUR = NVFP4(scaling="per_token", four_over_six="mse", e4m3_max=256)


def plan_with(*rules, base="nvfp4-rl"):
    return plan_model(load_recipe({"extends": base, "rules": list(rules)}), SHAPES)


def test_no_other_rule_reaches_it():
    assert {name for name in shipped_recipes() if plan_model(name, SHAPES).cache_formats} == {
        "nvfp4-rl-kv4",
        "nvfp4-rl-kv8",
    }
    for modules in (None, "attention"):
        assert not plan_with({"layers": "all", "modules": modules, "precision": "nvfp4"}).cache_formats
    plan = plan_with({"modules": "kv_cache", "precision": "nvfp4"}, {"layers": 0, "precision": "bf16"})
    assert plan.cache_formats == dict.fromkeys(range(4), CacheFormat(FOUR, FOUR))


@pytest.mark.parametrize("name", ["nvfp4-rl-kv4", "nvfp4-rl-kv8"])
def test_the_shipped_ones_have_the_linears_of_nvfp4_rl(name):
    assert dict(plan_model(name, SHAPES).items()) == dict(plan_model("nvfp4-rl", SHAPES).items())


@pytest.mark.parametrize("base", ["nvfp4-w4a16", "nvfp4-rl-no-per-token"])
def test_its_scales_are_always_a_tokens_own(base):
    plan = plan_with({"modules": "kv_cache.values", "layers": 1, "precision": "nvfp4"}, base=base)
    assert plan.cache_formats == {1: CacheFormat(None, FOUR)}


def test_bytes_a_token():
    plan = plan_with({"layers": "last 1", "modules": "kv_cache", "precision": "bf16"}, base="nvfp4-rl-kv8")
    assert plan.cache_formats == dict.fromkeys(range(3), CacheFormat(MXFP8(), MXFP8()))
    assert (cache_bytes(None, SHAPES), cache_bytes(plan, SHAPES)) == (2 * 4 * 512, 2 * (3 * 272 + 512))
    memory = MemoryModel(plan, SHAPES)
    assert memory.engine_cache(ServerLayout(), 10) == 10 * cache_bytes(plan, SHAPES)


def test_a_python_rule_is_spelled_out():
    register_rule("odd_cache", lambda site, _: site.layer % 2)
    plan = plan_with({"modules": "kv_cache", "rule": "odd_cache", "precision": "nvfp4"})
    assert list(plan.cache_formats) == [1, 3]
    assert plan_model(plan.resolved_recipe(), SHAPES).cache_formats == plan.cache_formats


def test_a_checkpoint_knows_its_cache(tmp_path):
    write_record(tmp_path, plan_model("nvfp4-rl", SHAPES))
    with pytest.raises(InputError, match=r"first in layers\.0\.kv_cache\.keys"):
        refuse_other_recipe(tmp_path, plan_model("nvfp4-rl-kv8", SHAPES))
