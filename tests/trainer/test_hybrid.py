"""Recipes resolve on `HybridModel`, in Hugging Face's layer numbers."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
)
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.transformer_config import TransformerConfig

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.trainer.build.layers import RMSNorm
from tests.support.architectures import SIZES, loss_of, quantized_paths, recipe_file
from tests.support.models import layout
from tests.support.ranks import run_on_ranks


class Mixer(torch.nn.Module):
    """A Mamba layer's place in the stack; its kernels need a GPU and play no part in numbering."""

    def __init__(self, layer_number, **_):
        super().__init__()
        self.layer_number, self.mixer = layer_number, torch.nn.Identity()


def hybrid(pattern, stages=1, **options):
    dense, sparse = (get_gpt_layer_local_spec(experts, normalization="RMSNorm") for experts in (None, 4))
    no_mlp = {"pre_mlp_layernorm": IdentityOp, "mlp": IdentityOp, "mlp_bda": IdentityFuncOp}
    no_attention = {
        "input_layernorm": IdentityOp,
        "self_attention": IdentityOp,
        "self_attn_bda": IdentityFuncOp,
    }
    stack = HybridStackSubmodules(
        mamba_layer=Mixer,
        attention_layer=replace(dense, submodules=replace(dense.submodules, **no_mlp)),
        mlp_layer=replace(dense, submodules=replace(dense.submodules, **no_attention)),
        moe_layer=replace(sparse, submodules=replace(sparse.submodules, **no_attention)),
    )
    stack.final_norm = RMSNorm
    config = TransformerConfig(
        num_layers=len(pattern.replace("|", "")), pipeline_model_parallel_size=stages, **SIZES
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    spec = ModuleSpec(HybridStack, submodules=stack)
    with patch(f"{HybridStack.__module__}.TENorm", RMSNorm, create=True):  # 0.20 has no `final_norm`
        return HybridModel(config, spec, 128, 16, pattern, pg_collection=groups, **options)


def test_hybrid_pairs_of_attention_and_mlp_are_one_layer(one_rank, tmp_path):
    model = hybrid("*-*E*E*E")
    plan = apply_recipe(model, recipe_file(tmp_path, "[{layers: 1, precision: bf16}]"))
    assert len(plan.layout.layers) == 4
    assert quantized_paths(model) == {"decoder.layers.5.mlp.experts"}
    loss_of(model).backward()


def test_hybrid_positions_are_layers_as_in_nemotron_h(one_rank, tmp_path):
    model = hybrid("MEM*EME")
    assert (
        len(apply_recipe(model, recipe_file(tmp_path, "[{layers: 1, precision: bf16}]")).layout.layers) == 7
    )
    assert quantized_paths(model) == {"decoder.layers.4.mlp.experts"}


def test_ambiguous_hybrid_numbers_are_refused_until_the_count_is_given(one_rank, tmp_path):
    recipe = recipe_file(tmp_path, "[{layers: 1, precision: bf16}]")
    with pytest.raises(InputError, match="could be 4 or 8 Hugging Face layers"):
        apply_recipe(hybrid("MEME*EME"), recipe)
    with pytest.raises(InputError, match="hf_layers is 5, but this model has 4 or 8"):
        apply_recipe(hybrid("MEME*EME"), recipe, hf_layers=5)
    with pytest.raises(InputError, match="neither alternates"):
        apply_recipe(hybrid("**EE"), recipe)
    for count, positions in ((4, (1, 5)), (8, (3, 5))):
        apply_recipe(model := hybrid("MEME*EME"), recipe, hf_layers=count)
        assert quantized_paths(model) == {f"decoder.layers.{position}.mlp.experts" for position in positions}


def hybrid_stage():
    with layout(pipeline=2):
        first = torch.distributed.get_rank() == 0
        model = hybrid("*E*|E*E*E", stages=2, pre_process=first, post_process=not first)
        apply_recipe(model, "nvfp4-rl")
        return quantized_paths(model)


def test_a_hybrid_layer_may_straddle_two_stages():
    assert run_on_ranks(2, hybrid_stage) == [
        {"decoder.layers.1.mlp.experts"},
        {"decoder.layers.0.mlp.experts", "decoder.layers.2.mlp.experts"},
    ]
