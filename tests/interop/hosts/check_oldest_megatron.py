"""What is refused on megatron-core 0.16."""

import pytest
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.preflight import prepare_run
from tests.support.models import config_of, layout, megatron_model


def test_experts_without_linears_are_refused_and_not_left_in_bf16(monkeypatch):
    kernels = "megatron.core.transformer.moe.grouped_gemm_util"
    monkeypatch.setattr(f"{kernels}.assert_grouped_gemm_is_available", lambda: None)
    with layout(), pytest.raises(InputError, match="legacy GroupedMLP"):
        config = megatron_model(config_of("qwen3_moe"))[0].config
        apply_recipe(GPTModel(config, get_gpt_decoder_block_spec(config, False), 131, 16), "nvfp4-rl")


def test_train_says_which_release_it_needs(tmp_path):
    with pytest.raises(InputError, match=r"needs megatron-core 0\.21, and 0\.16"):
        prepare_run(load_run_config("tiny"), tmp_path / "run")
