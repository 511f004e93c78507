"""The trainer and the built-in sampler under a recipe that quantizes the KV cache."""

import pytest
import torch

from megatron_nvfp4 import InputError, apply_recipe, load_recipe
from megatron_nvfp4.engines.builtin import InProcessEngine
from megatron_nvfp4.hosts.selection import select_from_environment
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.numerics import token_logprobs
from megatron_nvfp4.sampler.engine import BuiltInSampler
from megatron_nvfp4.sampler.fixed_shapes import FixedShapes
from megatron_nvfp4.sampler.skeleton import transformers_config
from megatron_nvfp4.sampler.types import Request, SamplingParams
from megatron_nvfp4.sync import WeightSync
from megatron_nvfp4.trainer.build.model import build_chunks
from megatron_nvfp4.trainer.ranks import current_device
from tests.support.models import config_of, layout, megatron_model
from tests.support.ranks import run_on_ranks

pytestmark = pytest.mark.usefixtures("one_rank")

# Without 4-bit activations, which would amplify every other rounding.
CACHE_ALONE = load_recipe(
    {
        "precisions": {"four": {"format": "nvfp4"}},
        "rules": [{"modules": "kv_cache", "layers": "0-2", "precision": "four"}],
    }
)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("bitwise", [True, False])
@torch.no_grad()
def test_the_trainer_sees_what_the_sampler_stores(family, bitwise, monkeypatch):
    config = config_of(family)
    shapes, [model], [other] = describe_model(config), megatron_model(config), megatron_model(config)
    plan = apply_recipe(model, CACHE_ALONE, bitwise=bitwise, quiet=True)
    apply_recipe(other, "bf16", bitwise=bitwise, quiet=True)
    sampler = BuiltInSampler(transformers_config(shapes), shapes, plan, current_device(), bitwise)
    WeightSync([model], plan, [InProcessEngine(sampler)], shapes).update()
    held, step = {}, FixedShapes.step

    def noting(self, tokens):
        held.update(self._stored)
        return step(self, tokens)

    monkeypatch.setattr(FixedShapes, "step", noting)
    settings = SamplingParams(
        max_new_tokens=12, temperature=1.0, batch_size=4, stop_tokens=frozenset(), return_routes=False
    )
    samples = sampler.generate([Request(list(range(1, 9 * n)), n) for n in range(1, 5)], settings)
    assert [[(x.dtype, x.shape[2]) for x in held[layer]] for layer in range(3)] == [[(torch.uint8, 48)]] * 3
    assert [x.dtype for x in held[3]] == [torch.bfloat16] * 2

    def gaps(trainer):
        for one in samples:
            tokens = torch.tensor([one.prompt + one.response], device=current_device())
            logprobs = token_logprobs(trainer(tokens[:, :-1], None, None)[0, -12:], tokens[0, -12:])
            yield (logprobs.cpu() - torch.tensor(one.logprobs)).abs()

    matched, unmatched = (torch.cat(list(gaps(trainer))).mean() for trainer in (model, other))
    assert unmatched > 0.02 and matched <= (0 if bitwise else 0.7 * unmatched)


def test_the_table_shows_it(caplog):
    apply_recipe(megatron_model(config_of("qwen3_moe")), "nvfp4-rl-kv4")
    assert "keys nvfp4 4/6(mse 256), values nvfp4 4/6" in caplog.text


def test_latent_attention_is_refused():
    with pytest.raises(InputError, match="quantizes kv_cache, which needs grouped-query attention"):
        apply_recipe(megatron_model(config_of("deepseek_v3")), "nvfp4-rl-kv8")


def apply_with_copied_heads():
    with layout(tensor=2) as parallel, pytest.raises(InputError) as refusal:
        architecture = architecture_of(transformers_config(describe_model(config_of("qwen3_moe"))))
        apply_recipe(build_chunks(architecture, parallel, num_query_groups=1), "nvfp4-rl-kv8")
    return str(refusal.value)


@pytest.mark.long
def test_a_rank_with_only_some_queries_of_a_key_is_refused():
    assert "2 tensor-parallel ranks share 1 key-value heads" in run_on_ranks(2, apply_with_copied_heads)[0]


def test_a_frameworks_trainer_refuses_it(monkeypatch):
    monkeypatch.setenv("MEGATRON_NVFP4_RECIPE", "nvfp4-rl-kv8")
    with select_from_environment("verl"), pytest.raises(InputError, match="KV cache does not cover verl"):
        megatron_model(config_of("qwen3_moe"))


@pytest.mark.parametrize("applied", [None, "nvfp4-rl"])
def test_a_sync_refuses_a_model_that_does_not_round_its_cache(applied):
    config = config_of("qwen3_moe")
    chunks = megatron_model(config)
    if applied:
        apply_recipe(chunks, applied, quiet=True)
    with pytest.raises(InputError, match="apply_recipe"):
        WeightSync(chunks, plan_model("nvfp4-rl-kv8", config), [InProcessEngine(None)], config)
