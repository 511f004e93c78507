"""`apply_recipe(..., bitwise=True)` changes a model's roundings and nothing else."""

from dataclasses import fields

import pytest
import torch
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.transformer.transformer_config import MLATransformerConfig
from transformers import AutoModelForCausalLM

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.numerics import token_logprobs
from megatron_nvfp4.trainer.bitwise.limits import _SETTINGS
from megatron_nvfp4.trainer.quantize.apply import is_bitwise
from megatron_nvfp4.trainer.ranks import current_device
from tests.support.models import (
    BITWISE_CASES,
    YARN,
    config_of,
    megatron_model,
    save_hugging_face_model,
    with_every_expert,
)

pytestmark = pytest.mark.usefixtures("one_rank")
LLAMA = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def tokens():
    return torch.randint(131, (4, 32), generator=torch.Generator().manual_seed(1)).to(current_device())


@pytest.mark.parametrize(("family", "changes"), BITWISE_CASES)
def test_in_bf16_it_is_transformers_model_with_the_ordinary_gradients(tmp_path, family, changes):
    save_hugging_face_model(tmp_path, family, **changes, **with_every_expert(family))
    [plain], [model] = (megatron_model(read_model_config(tmp_path), weights=tmp_path) for _ in range(2))
    apply_recipe(plain, "bf16")
    apply_recipe(model, "bf16", bitwise=True)
    logits, targets = model(tokens(), None, None), tokens().roll(-1, 1)
    token_logprobs(logits, targets).sum().backward()
    plain(tokens(), None, None).float().log_softmax(-1).gather(2, targets[..., None]).sum().backward()

    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    expected = theirs.to(current_device())(tokens()).logits.double().log_softmax(-1)
    assert (expected.exp() * (expected - logits.double().log_softmax(-1))).sum(-1).mean() < 2e-4
    errors = {
        name: float((ours.grad - ordinary.grad).float().norm() / ordinary.grad.float().norm())
        for (name, ours), ordinary in zip(model.named_parameters(), plain.parameters(), strict=True)
    }
    assert max(errors.values()) < 0.05, errors


@torch.no_grad()
def test_a_token_s_logits_depend_neither_on_its_batch_nor_on_what_follows():
    [model] = megatron_model(config_of("qwen2_moe"))
    apply_recipe(model, "nvfp4-rl", bitwise=True)
    assert torch.equal(model(tokens(), None, None)[2:3, :7], model(tokens()[2:3, :7], None, None))


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("qwen3_moe", {}, {"hidden_dropout": 0.1}, "config.hidden_dropout=0.1"),
        ("qwen3_moe", {}, {"moe_token_dispatcher_type": "allgather"}, "Set it to alltoall"),
        ("qwen3_moe", {}, {"moe_training_matches_inference": True}, "Megatron's own engine"),
        ("qwen3_moe", {"rope_parameters": LLAMA}, {}, "rotary embeddings of the type llama3"),
        ("deepseek_v32", {}, {}, "config.experimental_attention_variant"),
        (
            "qwen3_moe",
            {},
            {"layernorm_zero_centered_gamma": True},
            "without gated delta layers. Set it to False",
        ),
        (
            "qwen3_next",
            {},
            {"layernorm_zero_centered_gamma": False},
            "with gated delta layers. Set it to True",
        ),
        (
            "qwen3_next",
            {},
            {"gdn_pre_gated_delta_rule_fusion": True},
            "config.gdn_pre_gated_delta_rule_fusion",
        ),
    ],
)
def test_what_a_sampler_could_not_repeat_is_refused_by_name(family, changes, settings, message):
    [model] = megatron_model(config_of(family, **changes))
    vars(model.config).update(settings)
    with pytest.raises(InputError, match=message):
        apply_recipe(model, "nvfp4-rl", bitwise=True)
    assert not is_bitwise(model)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@torch.no_grad()
def test_megatron_s_own_yarn_is_understood(family):
    """A host's model has no Hugging Face config to tell its rotary embedding."""
    config = config_of(family, rope_parameters=YARN)
    [ours], [hosts] = megatron_model(config), megatron_model(config)
    del hosts.hf_config
    owners = [layer.self_attention for layer in hosts.decoder.layers] if family == "deepseek_v3" else [hosts]
    for owner in owners:
        width = 2 * len(owner.rotary_pos_emb.inv_freq)
        owner.rotary_pos_emb = YarnRotaryEmbedding(
            width, scaling_factor=4.0, original_max_position_embeddings=64
        )
    hosts.position_embedding_type = "none" if family == "deepseek_v3" else "yarn"
    for model in (ours, hosts):
        apply_recipe(model, "nvfp4-rl", bitwise=True)
    assert torch.equal(ours(tokens(), None, None), hosts(tokens(), None, None))


def test_a_host_s_other_scaling_is_refused():
    [model] = megatron_model(config_of("qwen3_moe", rope_parameters=LLAMA))
    del model.hf_config
    with pytest.raises(InputError, match="other scaling than linear or YaRN"):
        apply_recipe(model, "nvfp4-rl", bitwise=True)


def test_a_quantized_latent_attention_is_refused(tmp_path):
    (tmp_path / "recipe.yaml").write_text("extends: nvfp4-rl\nrules: [{layers: 0, precision: nvfp4}]")
    with pytest.raises(InputError, match=r"Keep attention\.qkv in bf16"):
        apply_recipe(megatron_model(config_of("deepseek_v3")), tmp_path / "recipe.yaml", bitwise=True)


def test_every_refused_setting_is_one_of_megatron_s():
    named = {name for off, needed in _SETTINGS.values() for name in (*off.split(), *needed)}
    assert named - {field.name for field in fields(MLATransformerConfig)} == set()


def test_padding_on_the_left_is_refused_and_a_causal_mask_is_not():
    [model] = megatron_model(config_of("qwen3_moe"))
    apply_recipe(model, "nvfp4-rl", bitwise=True)
    hidden = torch.ones(4, 1, 32, 32, dtype=torch.bool, device=current_device()).triu(1)
    assert torch.equal(model(tokens(), None, hidden), model(tokens(), None, None))
    hidden[0, 0, :, :3] = True
    with pytest.raises(InputError, match="Pad on the right"):
        model(tokens(), None, hidden)
