"""Under BF16, the Megatron model is the transformers model."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.files.hub import model_folder
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.trainer.ranks import current_device
from tests.support.models import FAMILIES, YARN, megatron_model, save_hugging_face_model

pytestmark = pytest.mark.usefixtures("one_rank")

TEXT = (
    "A lighthouse keeper climbs the stairs every evening to trim the lamp. Ships that pass at night use its "
    "beam to keep clear of the rocks, and the keeper writes each of them into a log. In winter the supply "
    "boat comes once a month, if the weather allows. To find the area of the circular gallery, he measures "
    "its radius, squares it and multiplies by pi.\n\ndef area(radius):\n    return math.pi * radius ** 2\n"
)


@torch.no_grad()
def kl_from_transformers(folder, tokens, dtype):
    """For each token, with both models in `dtype`."""
    tokens = tokens.to(current_device())
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    expected = theirs.to(current_device())(tokens).logits.double().log_softmax(-1)
    del theirs
    types = {"params_dtype": dtype, "bf16": dtype == torch.bfloat16}
    [ours] = megatron_model(read_model_config(folder), weights=folder, **types)
    apply_recipe(ours, "bf16")
    got = ours(tokens, None, None).double().log_softmax(-1)
    return (expected.exp() * (expected - got)).sum(-1)


VARIANTS = [
    ("qwen3_moe", {"rope_parameters": YARN | {"attention_factor": 1.3}}),
    ("glm4_moe", {"n_group": 4, "topk_group": 2, "norm_topk_prob": False}),
    ("glm4_moe", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    ("deepseek_v3", {"num_experts_per_tok": 1}),
]


@pytest.mark.parametrize(("family", "changes"), [*((family, {}) for family in FAMILIES), *VARIANTS])
@pytest.mark.long
def test_each_family(tmp_path, family, changes):
    tokens = torch.randint(131, (4, 32), generator=torch.Generator().manual_seed(1))
    save_hugging_face_model(tmp_path, family, **changes)
    assert kl_from_transformers(tmp_path, tokens, torch.bfloat16).mean() < 5e-3
    # BF16's rounding could hide a small mistake, and float32's cannot.
    assert kl_from_transformers(tmp_path, tokens, torch.float32).max() < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 5e-3), (torch.float32, 1e-6)], ids=str)
def test_granite_with_its_real_weights(dtype, limit):
    folder = model_folder("ibm-granite/granite-3.1-1b-a400m-instruct")
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    kl = kl_from_transformers(folder, tokens, dtype).mean()
    print(f"KL(transformers || Megatron) = {kl:.2e} over {tokens.numel()} tokens in {dtype}")
    assert kl < limit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "has no tensor model.norm.weight"),
        (lambda tensors: tensors["model.norm.weight"].fill_(torch.nan), "model.norm.weight holds NaN"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"has shape \(3,\)"),
    ],
)
def test_damaged_weights_are_named(tmp_path, damage, message):
    file = save_hugging_face_model(tmp_path, "qwen3_moe") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    damage(tensors)
    save_file(tensors, file)
    with pytest.raises(InputError, match=message):
        megatron_model(read_model_config(tmp_path), weights=tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    save_hugging_face_model(tmp_path, "qwen3_moe")
    (tmp_path / "model.safetensors").rename(tmp_path / "first.safetensors")
    index = {"weight_map": {"lm_head.weight": "first.safetensors", "b": "second.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"second\.safetensors, which holds b, is missing"):
        megatron_model(read_model_config(tmp_path), weights=tmp_path)
