"""`train`'s models of each kind of attention, when TransformerEngine's modules make them up."""

from unittest.mock import patch

import pytest
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from transformers import AutoModelForCausalLM

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.sync import WeightSync, export_checkpoint
from megatron_nvfp4.trainer.checkpoint import save_state
from tests.support.models import megatron_model, save_hugging_face_model
from tests.sync.cases import Recorder, as_bytes, assert_same, tensors_in

pytestmark = [pytest.mark.usefixtures("blackwell"), pytest.mark.filterwarnings("ignore")]


def layer_norm(x, weight, bias, eps, *_):
    """In place of TE's kernel, for the indexer's keys."""
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps), *torch.empty(2, len(x))


def assert_sync_and_exports_agree(model, weights, folder):
    with WeightSync(model, apply_recipe(model, "nvfp4-rl"), [engine := Recorder()], weights) as sync:
        sync.update()
    (folder / "saved").mkdir()
    with patch("torch.cuda.is_available", lambda: False):
        save_state(folder / "saved", model)
    export_checkpoint(weights, folder / "expected", "nvfp4-rl", device="cpu")
    export_checkpoint(folder / "saved", folder / "found", "nvfp4-rl", config=weights, device="cpu")
    expected = as_bytes(tensors_in(folder / "expected"))
    assert_same(engine.received, expected)
    assert_same(as_bytes(tensors_in(folder / "found")), expected)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "glm_moe_dsa", "qwen3_next"])
def test_the_model_is_transformers(tmp_path, family):
    weights = save_hugging_face_model(tmp_path / "model", family)
    tokens = torch.randint(131, (4, 32), generator=torch.Generator().manual_seed(1))
    [model] = megatron_model(read_model_config(weights), weights=weights, use_cpu_initialization=True)
    with torch.no_grad(), patch("transformer_engine.pytorch.ops.basic.layer_norm.layernorm_fwd", layer_norm):
        found = model(tokens, None, None).double().log_softmax(-1)
        with patch("torch.cuda.is_available", lambda: False):
            theirs = AutoModelForCausalLM.from_pretrained(weights, experts_implementation="eager")
            expected = theirs(tokens).logits.double().log_softmax(-1)
    assert (expected.exp() * (expected - found)).sum(-1).mean() < 5e-3
    assert_sync_and_exports_agree(model, weights, tmp_path)


def test_latent_attention_with_its_first_projections_fused(tmp_path):
    """Megatron splits that parameter itself as it saves, which checks our split of it."""
    weights = save_hugging_face_model(tmp_path / "model", "deepseek_v3")
    with patch(
        "megatron_nvfp4.trainer.build.model.block_spec", lambda c, _: get_gpt_decoder_block_spec(c, True)
    ):
        settings = {"use_cpu_initialization": True, "mla_down_proj_fusion": True}
        [model] = megatron_model(read_model_config(weights), weights=weights, **settings)
    assert hasattr(model.decoder.layers[0].self_attention, "linear_qkv_down_proj")
    assert_sync_and_exports_agree(model, weights, tmp_path)
