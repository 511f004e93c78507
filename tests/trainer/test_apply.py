"""`apply_recipe` on one rank."""

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import MLATransformerConfig

from megatron_nvfp4 import InputError, RunError, apply_recipe
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.numerics import NVFP4, quantize
from megatron_nvfp4.plugin import fixed_weights
from megatron_nvfp4.recipe.loading import shipped_recipes
from megatron_nvfp4.trainer.quantize import weight_quantizer
from megatron_nvfp4.trainer.quantize.report import running_numerics
from megatron_nvfp4.trainer.ranks import current_device
from megatron_nvfp4.trainer.sites import find_sites
from tests.support.models import config_of, megatron_model

pytestmark = pytest.mark.usefixtures("one_rank")

CONFIG = config_of("qwen2_moe")


def tokens():
    return torch.randint(131, (2, 16), generator=torch.Generator().manual_seed(0)).to(current_device())


def logits(model):
    return model(tokens(), None, None)


def quantized(model):
    return {
        (site.position.index, site.module)
        for site in find_sites(model)
        if running_numerics(site.linear).weights
    }


@pytest.mark.parametrize("recipe", shipped_recipes())
def test_the_built_model_gets_the_plan_of_its_config(recipe):
    [model], [plain] = megatron_model(CONFIG), megatron_model(CONFIG)
    apply_recipe(plain, "bf16")
    before = logits(plain)
    plan = apply_recipe(model, recipe)
    assert dict(plan.items()) == dict(plan_model(recipe, CONFIG).items())
    after = logits(model)
    assert torch.equal(after, before) == (recipe == "bf16")
    after.float().square().mean().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("grouped", [True, False])
def test_a_quantized_linear_computes_the_format_s_product(grouped):
    [model] = megatron_model(CONFIG, moe_grouped_gemm=grouped)
    apply_recipe(model, "nvfp4-rl")
    assert quantized(model) == {
        (layer, f"routed_experts.fc{number}") for layer in (1, 2) for number in (1, 2)
    }
    experts = model.decoder.layers[1].mlp.experts
    x = torch.randn(5, 64, device=current_device()).bfloat16()
    if grouped:
        out, weight = experts.linear_fc1(x, [0, 0, 5, 0])[0], experts.linear_fc1.weight2
    else:
        out, weight = experts.local_experts[2].linear_fc1(x)[0], experts.local_experts[2].linear_fc1.weight
    settings = {"four_over_six": "mse", "e4m3_max": 256}
    rows = quantize(x, NVFP4(scaling="per_token", **settings)).dequantize(torch.float32)
    expected = rows @ quantize(weight, NVFP4(**settings)).dequantize(torch.float32).T
    torch.testing.assert_close(out.float(), expected, rtol=2**-7, atol=1e-5)


def test_megatron_s_own_local_spec_under_float16_module():
    config = megatron_model(CONFIG, perform_initialization=True, moe_grouped_gemm=False)[0].config
    model = GPTModel(
        config, get_gpt_decoder_block_spec(config, False), 131, 16, position_embedding_type="rope"
    )
    wrapped = Float16Module(config, model.to(current_device()))
    keys, before = list(wrapped.state_dict()), logits(wrapped)
    apply_recipe([wrapped], "nvfp4-baseline")
    assert list(wrapped.state_dict()) == keys
    assert len(quantized(model)) == 6
    assert not torch.equal(logits(wrapped), before)


def test_hooks_on_the_linears_run_and_change_nothing():
    [model] = megatron_model(CONFIG)
    apply_recipe(model, "nvfp4-rl")
    fused, calls = logits(model), []
    model.decoder.layers[1].mlp.experts.linear_fc2.register_forward_pre_hook(lambda *_: calls.append(1))
    assert torch.equal(logits(model), fused)
    assert calls == [1]


def test_weights_are_reused_only_inside_the_scope(monkeypatch):
    [model] = megatron_model(CONFIG)
    apply_recipe(model, "nvfp4-rl")
    calls, original = [], weight_quantizer.quantize_experts
    monkeypatch.setattr(
        weight_quantizer, "quantize_experts", lambda *args: calls.append(1) or original(*args)
    )
    with fixed_weights(model):
        before = logits(model)
        with fixed_weights(model):
            logits(model)
        assert torch.equal(logits(model), before)
    assert len(calls) == 4

    weight = model.decoder.layers[1].mlp.experts.linear_fc2.weight0
    version = weight._version
    weight.data.neg_()  # as Megatron's optimizer writes
    assert weight._version == version
    after = logits(model)
    assert not torch.equal(after, before)
    with fixed_weights(model):
        assert torch.equal(logits(model), after)


def test_the_table_is_read_back_and_folds_equal_layers(caplog):
    apply_recipe(megatron_model(CONFIG), "nvfp4-rl")
    heading, _, *rows = [" ".join(line.split()) for line in caplog.messages[-1].splitlines()]
    assert heading.startswith("Recipe nvfp4-rl on the ")
    assert rows == [
        "0 attention, dense_mlp bf16",
        "1-2 routed_experts nvfp4 W 1x16 4/6(mse 256), A per_token 4/6(mse 256), dequantized backward",
        "attention, shared_experts bf16",
        "3 attention, routed_experts, shared_experts bf16",
    ]


@pytest.mark.parametrize(
    ("field", "value", "flag"),
    [
        ("fp4_param", True, "--fp4-param-gather"),
        ("fp8", "e4m3", "--fp8-format"),
        ("fp4", "e2m1", "--fp4-format"),
        ("quant_recipe", object(), "--te-precision-config-file"),
        ("first_last_layers_bf16", True, "--first-last-layers-bf16"),
        ("use_transformer_engine_op_fuser", True, "--use-transformer-engine-op-fuser"),
        ("cuda_graph_impl", "transformer_engine", "--cuda-graph-impl"),
    ],
)
def test_conflicting_settings_are_refused_and_change_nothing(field, value, flag):
    [model] = megatron_model(CONFIG)
    setattr(model.config, field, value)
    with pytest.raises(InputError, match=flag):
        apply_recipe(model, "nvfp4-rl")
    assert not quantized(model)


def test_every_conflict_names_a_real_field_and_flag():
    import argparse

    from megatron.training.arguments import add_megatron_arguments

    from megatron_nvfp4.trainer.quantize.conflicts import _CONFLICTS

    flags = add_megatron_arguments(argparse.ArgumentParser())._option_string_actions
    assert [conflict for conflict in _CONFLICTS if not hasattr(MLATransformerConfig, conflict.field)] == []
    assert [conflict.flag for conflict in _CONFLICTS if conflict.flag not in (None, *flags)] == []


def test_a_second_recipe_is_refused():
    [model] = megatron_model(CONFIG)
    apply_recipe(model, "nvfp4-rl")
    with pytest.raises(InputError, match="already runs recipe 'nvfp4-rl'"):
        apply_recipe(model, "mxfp8")


def test_what_is_no_bare_megatron_model_is_refused():
    with pytest.raises(InputError, match="no Megatron-Core GPTModel"):
        apply_recipe(torch.nn.Linear(16, 16), "nvfp4-rl")
    [model] = megatron_model(CONFIG)
    with pytest.raises(InputError, match="already wrapped"):
        apply_recipe(
            DistributedDataParallel(model.config, DistributedDataParallelConfig(), model), "nvfp4-rl"
        )


def test_a_width_that_cuts_a_block_is_refused():
    with pytest.raises(InputError, match=r"routed_experts\.fc2 of layer 1 has an input width of 40"):
        apply_recipe(megatron_model(CONFIG | {"moe_intermediate_size": 40}), "nvfp4-rl")


def test_a_missing_back_end_is_an_error():
    with pytest.raises(InputError, match="The te back end cannot run here"):
        apply_recipe(megatron_model(CONFIG), "nvfp4-rl", backend="te")
    with pytest.raises(InputError, match="Did you mean 'triton'"):
        apply_recipe(megatron_model(CONFIG), "nvfp4-rl", backend="tritn")


@pytest.mark.gpu
def test_the_reference_back_end_does_not_quietly_use_kernels():
    [model] = megatron_model(CONFIG)
    apply_recipe(model, "nvfp4-rl", backend="reference")
    with pytest.raises(RunError, match="runs on cpu tensors"):
        logits(model)


def test_a_linear_replaced_afterwards_is_caught():
    [model], [other] = megatron_model(CONFIG), megatron_model(CONFIG)
    apply_recipe(model, "nvfp4-rl")
    model.decoder.layers[2].mlp = other.decoder.layers[2].mlp
    with pytest.raises(RunError, match="of layer 2 was changed"):
        logits(model)
