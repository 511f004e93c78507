"""A gap of 0 cannot show a fault that both sides share, so the sampler is compared with transformers."""

import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RotaryEmbedding

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.decoder.spec import DecoderSpec
from megatron_nvfp4.engines.builtin import InProcessEngine
from megatron_nvfp4.models import describe_model, read_model_config
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.sampler import engine
from megatron_nvfp4.sampler.skeleton import completed_config, transformers_config
from megatron_nvfp4.sampler.types import Request, SamplingParams
from megatron_nvfp4.sync import WeightSync
from megatron_nvfp4.trainer.ranks import current_device
from tests.support.models import BITWISE_CASES, megatron_model, save_hugging_face_model

pytestmark = pytest.mark.usefixtures("one_rank")

ROOT = Path(__file__).parents[2]
STEPS, LENGTHS = 6, (1, 2, 5, 9, 17, 30, 41, 64, 70, 77, 90)
# Rounding flips a few routes, so the limit is on the median. A right model gives about 2e-5.
MEDIAN_KL = 7e-5
FAULTS = {
    "rotary base": lambda config: config.rope_parameters.update(rope_theta=3e4),
    "attention scale": lambda config: vars(config).update(attention_multiplier=0.16),
    "number of experts": lambda config: vars(config).update(num_experts_per_tok=3),
}


@torch.no_grad()
def kl_from_transformers(folder, monkeypatch, fault=None):
    """[sequences, steps]. The first step is a prefill, and the others read the cache."""
    shapes, device = describe_model(folder), current_device()
    config = transformers_config(shapes)
    if fault:
        fault(config)
    chunks = megatron_model(read_model_config(folder), weights=folder)
    plan = apply_recipe(chunks, "bf16", quiet=True)
    sampler, logits, draw = engine.BuiltInSampler(config, shapes, plan, device, True), [], engine.draw
    WeightSync(chunks, plan, [InProcessEngine(sampler)], shapes).update()
    monkeypatch.setattr(engine, "draw", lambda rows, *more: logits.append(rows.clone()) or draw(rows, *more))
    random = torch.Generator().manual_seed(0)
    requests = [Request(torch.randint(131, (size,), generator=random).tolist(), size) for size in LENGTHS]
    settings = SamplingParams(
        max_new_tokens=STEPS, temperature=1.0, batch_size=16, stop_tokens=frozenset(), return_routes=False
    )
    samples = sampler.generate(requests, settings)

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    inputs = (torch.tensor([one.prompt + one.response[:-1]]) for one in samples)
    expected = torch.cat([theirs(tokens).logits[:, -STEPS:] for tokens in inputs]).double().log_softmax(-1)
    return (expected.exp() * (expected - torch.stack(logits, 1).cpu().double().log_softmax(-1))).sum(-1)


@pytest.mark.parametrize(("family", "changes"), BITWISE_CASES)
def test_prefill_and_cached_decoding_are_transformers(tmp_path, monkeypatch, family, changes):
    kl = kl_from_transformers(save_hugging_face_model(tmp_path, family, **changes), monkeypatch)
    assert kl.median(0).values.max() < MEDIAN_KL


def test_the_rotation_of_the_published_deepseek_v3_is_transformers():
    shapes = describe_model(ROOT / "configs/models/deepseek-v3.json")
    config = completed_config(shapes)
    spec, theirs = DecoderSpec.of(architecture_of(config, shapes)), DeepseekV3RotaryEmbedding(config)
    torch.testing.assert_close(spec.rotary.speeds(), theirs.inv_freq.data, rtol=1e-5, atol=0)
    assert spec.rotary.magnitude == theirs.attention_scaling
    assert spec.attention_scale == pytest.approx((0.1 * math.log(40) + 1) ** 2 / math.sqrt(192))


@pytest.mark.parametrize("fault", FAULTS)
def test_that_comparison_sees_a_wrong(tmp_path, monkeypatch, fault):
    kl = kl_from_transformers(save_hugging_face_model(tmp_path, "granitemoe"), monkeypatch, FAULTS[fault])
    assert kl.median() > MEDIAN_KL
