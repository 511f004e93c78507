"""Checkpoints that a user's own Megatron script saved."""

import json
from argparse import Namespace
from collections import OrderedDict

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.cli import main
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.sync import WeightSync, export_checkpoint
from tests.support.models import layout, megatron_model, save_hugging_face_model
from tests.sync.cases import Recorder, as_bytes, assert_same, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")


def save_as_a_script_does(folder, weights, metadata=None, **settings):
    """Gives what a sync of that model sends."""
    folder.mkdir()
    with layout():
        [model] = megatron_model(read_model_config(weights), weights=weights, **settings)
        groups = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        arguments = Namespace(**settings, dtype=torch.bfloat16, more=OrderedDict(a=torch.ones(1)))
        state = {"model": model.sharded_state_dict(metadata=groups | (metadata or {})), "args": arguments}
        dist_checkpointing.save(state, str(folder))
        with WeightSync(model, apply_recipe(model, "nvfp4-rl"), [engine := Recorder()], weights) as sync:
            sync.update()
    return engine.received


@pytest.mark.parametrize(
    ("family", "metadata", "settings"),
    [
        ("qwen3_moe", {"singleton_local_shards": True}, {}),
        ("qwen3_moe", {}, {"layernorm_zero_centered_gamma": True}),
        ("glm4_moe", {}, {"moe_grouped_gemm": False}),
    ],
)
def test_the_config_is_all_that_it_needs(tmp_path, family, metadata, settings):
    weights = save_hugging_face_model(tmp_path / "model", family)
    (weights / "merges.txt").write_text("a b")
    sent = save_as_a_script_does(saved := tmp_path / "saved", weights, metadata, **settings)
    with pytest.raises(InputError, match="with --config"):
        export_checkpoint(saved, tmp_path / "out", "nvfp4-rl")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(saved), str(tmp_path / "out"), "--recipe", "nvfp4-rl", "--config", str(weights)])
    assert_same(as_bytes(found := tensors_in(tmp_path / "out")), sent)
    assert (tmp_path / "out" / "merges.txt").exists()
    export_checkpoint(weights, tmp_path / "expected", "nvfp4-rl")
    for name, tensor in tensors_in(tmp_path / "expected").items():
        # A gain below 0.5 loses its last bits when one is taken from it.
        assert (found[name].float() - tensor.float()).abs().max() <= 2**-9 * ("norm" in name), name


def test_another_models_config_is_refused(tmp_path):
    weights = save_hugging_face_model(tmp_path / "model", "qwen2_moe")
    save_as_a_script_does(tmp_path / "saved", weights)
    for change, message in [
        ({"num_hidden_layers": 2}, r"holds decoder\.layers\.[23]\S+, which config.json does not describe"),
        ({"num_hidden_layers": 5}, r"has no tensor for model\.layers\.4"),
        ({"qkv_bias": False}, r"holds \S+linear_qkv\.bias"),
        ({"moe_intermediate_size": 32}, "config.json implies"),
    ]:
        (config := tmp_path / "other.json").write_text(json.dumps(read_model_config(weights) | change))
        with pytest.raises(InputError, match=message):
            export_checkpoint(tmp_path / "saved", tmp_path / "out", "bf16", config=config)
    with pytest.raises(InputError, match="Leave it out"):
        export_checkpoint(weights, tmp_path / "out", "bf16", config=weights)
