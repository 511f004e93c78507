"""From an export's bytes alone, the plugin's experts give the bits that the trainer's weights give."""

import pytest
import torch
from torch import nn

from megatron_nvfp4 import InputError
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.numerics.quantizer import quantize_experts
from megatron_nvfp4.numerics.routing import routed_experts
from megatron_nvfp4.packing.modules import PackedExperts
from megatron_nvfp4.recipe.loading import shipped_recipes
from megatron_nvfp4.serving.checked_load import CheckedLoad
from megatron_nvfp4.serving.parameter_map import ParameterMap
from megatron_nvfp4.serving.served_model import ServedModel
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.limits import Engine
from megatron_nvfp4.targets.settings import BITWISE_VARIABLE
from tests.support.models import config_of
from tests.sync.cases import random_tensors, save, tensors_in

CONFIG, EXPERTS = config_of("qwen3_moe"), "model.layers.0.mlp.experts"


@pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")
@pytest.mark.parametrize("recipe", shipped_recipes())
def test_every_shipped_recipe(tmp_path, monkeypatch, recipe):
    monkeypatch.setenv(BITWISE_VARIABLE, str("-kv" in recipe))
    torch.manual_seed(0)
    tensors = {name: value * torch.rand(()) for name, value in random_tensors(CONFIG).items()}
    plan = export_checkpoint(save(tmp_path / "bf16", CONFIG, tensors), tmp_path / "export", recipe)
    served, count = ServedModel.read(str(tmp_path / "export"), Engine()), CONFIG["num_experts"]
    assert served.plan.cache_formats == plan.cache_formats
    model = layer = nn.Module()
    for name in EXPERTS.split("."):
        layer.add_module(name, layer := nn.Module())
    experts = PackedExperts(served.plan, served.experts_of(0), count, layer)
    load = CheckedLoad(ParameterMap(model, served, lambda module: (0, 1)), served)
    list(load.sift(tensors_in(tmp_path / "export").items()))
    assert not load.finish()
    experts.refresh()

    def as_the_trainer_has(*parts):
        names = [[f"{EXPERTS}.{expert}.{part}_proj.weight" for part in parts] for expert in range(count)]
        weights = [torch.cat([tensors[name] for name in expert]) for expert in names]
        return quantize_experts(weights, numerics.weights) if numerics.weights else torch.stack(weights)

    numerics = plan.precision(0, "routed_experts.fc1").numerics
    given = torch.randn(9, CONFIG["hidden_size"]).bfloat16(), torch.rand(9, count).argsort(1)[:, :2]
    given += (torch.rand(9, 2),)
    stacks = as_the_trainer_has("gate", "up"), as_the_trainer_has("down")
    expected = routed_experts(*given, *stacks, numerics.activations, numerics.activations)
    assert expected.any() and experts(*given).equal(expected)


def test_an_engine_that_builds_experts_in_a_dense_layer_is_refused():
    shapes = describe_model(config_of("qwen2_moe", mlp_only_layers=[0]))
    with pytest.raises(InputError, match="builds experts in layer 0"):
        ServedModel(shapes, plan_model("nvfp4-rl", shapes)).experts_of(0)
