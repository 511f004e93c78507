"""The `te` back end on a model of real TransformerEngine modules."""

import os
from contextlib import nullcontext

import pytest
import torch
from megatron.core.extensions.transformer_engine import TEGroupedLinear, TELayerNormColumnParallelLinear
from transformer_engine.common.recipe import MXFP8BlockScaling, NVFP4BlockScaling

from megatron_nvfp4 import InputError, RunError, apply_recipe
from megatron_nvfp4.numerics import MXFP8, NVFP4
from megatron_nvfp4.plugin import fixed_weights
from megatron_nvfp4.recipe.loading import shipped_recipes
from megatron_nvfp4.trainer.sites import configs_of, find_sites, weights_of
from tests.interop.te.without_gpu import CAPABILITY, PRODUCTS, QUANTIZED, format_of
from tests.support.models import config_of, megatron_model

pytestmark = pytest.mark.usefixtures("blackwell")

TOKENS = torch.randint(131, (2, 16), generator=torch.Generator().manual_seed(0))
TWO_SETTINGS = """
extends: nvfp4-rl
precisions:
  other: {format: nvfp4, activations: per_tensor, weight_block: 16x16, backward: high_precision,
          four_over_six: {apply_to: weights, error: mae, e4m3_max: 448}}
  eight: {format: mxfp8}
rules:
  - {layers: 2, modules: [routed_experts, shared_experts], precision: other}
  - {layers: 0, modules: [attention, dense_mlp], precision: nvfp4}
  - {layers: 1, modules: attention, precision: eight}
"""


def te_model(**overrides):
    [model] = megatron_model(config_of("qwen2_moe"), use_cpu_initialization=True, **overrides)
    assert isinstance(model.decoder.layers[1].mlp.experts.linear_fc1, TEGroupedLinear)
    assert isinstance(model.decoder.layers[1].self_attention.linear_qkv, TELayerNormColumnParallelLinear)
    return model


def products_of_one_forward(model):
    """For each weight, the product that used it."""
    PRODUCTS.clear()
    model(TOKENS, None, None)
    used = {product.weight.data_ptr(): product for product in PRODUCTS}
    return [
        (site, used[weight.data_ptr()]) for site in find_sites(model) for weight in weights_of(site.linear)
    ]


def assert_follows_plan(model, plan):
    products = products_of_one_forward(model)
    assert len(products) == 4 * 2 + 2 + 3 * (2 + 2 * 4)
    for site, product in products:
        precision = plan.precision(site.position.index, site.module)
        planned = precision.numerics
        formats = [format_of(quantizer) for quantizer in product.quantizers]
        for got, wanted in zip(formats, (planned.weights, planned.activations), strict=True):
            # Fast error is no field of a quantizer: TE's kernels read a variable.
            assert got == (
                NVFP4(**vars(wanted) | {"fast_error": False}) if isinstance(wanted, NVFP4) else wanted
            )
        if precision.quantized:
            assert (
                type(product.recipe)
                is {"nvfp4": NVFP4BlockScaling, "mxfp8": MXFP8BlockScaling}[precision.format]
            )
            assert product.recipe.backward_override == precision.backward
            assert not any(quantizer.columnwise_usage for quantizer in product.quantizers)
            if site.module.startswith("routed_experts"):
                assert product.rows % {"nvfp4": 128, "mxfp8": 32}[precision.format] == 0
        else:
            assert product.recipe is None


@pytest.mark.parametrize("recipe", sorted(set(shipped_recipes()) - {"nvfp4-w4a16"}))
def test_every_product_runs_under_the_planned_recipe(recipe):
    model = te_model()
    plan = apply_recipe(model, recipe, backend="te")
    assert_follows_plan(model, plan)
    fast = any(p.weight_four_over_six and p.weight_four_over_six.fast_error for p in plan.precisions())
    assert os.environ.get("NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH", "0") == str(int(fast))


def test_the_quantizers_of_the_stable_recipe_spelt_out(caplog):
    model = te_model()
    apply_recipe(model, "nvfp4-rl")
    assert "on the te back end" in caplog.text
    quantized = [(site, product) for site, product in products_of_one_forward(model) if product.recipe]
    assert {(site.position.index, site.module) for site, _ in quantized} == {
        (layer, f"routed_experts.fc{number}") for layer in (1, 2) for number in (1, 2)
    }
    for site, product in quantized:
        weight, activation = product.quantizers
        assert (weight.row_scaled_nvfp4, activation.row_scaled_nvfp4) == (False, True)
        for quantizer in product.quantizers:
            assert (
                quantizer.nvfp4_use_4over6,
                quantizer.nvfp4_4over6_err_mode,
                quantizer.nvfp4_e4m3_max,
            ) == (True, "MSE", 256)
        for quantizer in (*product.quantizers, *site.linear.quantizers["scaling_bwd"]):
            assert not (quantizer.with_2d_quantization or quantizer.with_rht or quantizer.stochastic_rounding)
        assert product.recipe.backward_override == "dequantized"


def test_layers_with_different_settings(tmp_path):
    (tmp_path / "two.yaml").write_text(TWO_SETTINGS)
    model = te_model()
    assert_follows_plan(model, apply_recipe(model, tmp_path / "two.yaml", backend="te"))
    assert len({format_of(product.quantizers[0]) for product in PRODUCTS} - {None, MXFP8()}) == 2


def test_evaluation_and_sequential_experts_follow_the_plan():
    [model] = megatron_model(config_of("qwen2_moe"), use_cpu_initialization=True, moe_grouped_gemm=False)
    assert_follows_plan(model.eval(), apply_recipe(model, "nvfp4-rl", backend="te"))


@pytest.mark.parametrize("text", ["extends: nvfp4-rl", "extends: mxfp8", TWO_SETTINGS])
@torch.no_grad()
def test_portable_linears_in_a_te_model_compute_what_te_does(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text)
    logits = {}
    for backend in ("te", "reference"):
        model = te_model(bias_activation_fusion=False)
        apply_recipe(model, tmp_path / "recipe.yaml", backend=backend)
        logits[backend] = model(TOKENS, None, None)
    torch.testing.assert_close(logits["reference"], logits["te"], atol=0, rtol=0)
    assert not torch.equal(logits["te"], te_model(bias_activation_fusion=False)(TOKENS, None, None))


def test_before_blackwell_only_the_quantized_linears_change(monkeypatch, caplog):
    monkeypatch.setattr(CAPABILITY, "major", 9)
    model = te_model()

    def snapshot():
        keys = {
            name: (shard.key, getattr(shard, "global_shape", None))
            for name, shard in model.sharded_state_dict().items()
        }
        return keys, list(model.state_dict()), [id(parameter) for parameter in model.parameters()]

    before, types = snapshot(), {name: type(module) for name, module in model.named_modules()}
    with pytest.raises(InputError, match=r"need Blackwell, and this GPU has capability 9\.0"):
        apply_recipe(model, "nvfp4-rl", backend="te")
    apply_recipe(model, "nvfp4-rl")
    assert "on the triton back end" in caplog.text
    assert snapshot() == before
    changed = {name for name, module in model.named_modules() if type(module) is not types[name]}
    parts = ("", ".linear_fc1", ".linear_fc2")
    assert changed == {f"decoder.layers.{layer}.mlp.experts{part}" for layer in (1, 2) for part in parts}
    assert model.config.fp4 is None


def test_weights_only_goes_to_triton_and_says_why(caplog):
    with pytest.raises(InputError, match="te back end cannot run here"):
        apply_recipe(te_model(), "nvfp4-w4a16", backend="te")
    apply_recipe(te_model(), "nvfp4-w4a16")
    assert "on the triton back end" in caplog.text


@pytest.mark.parametrize("name", ["NVTE_USE_FAST_MATH", "NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH"])
def test_variables_that_would_change_bytes_are_refused_by_name(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(InputError, match=f"{name}=1"):
        apply_recipe(te_model(), "nvfp4-rl", backend="te")


def test_a_te_without_the_needed_fields_is_refused(monkeypatch, caplog):
    fields = {
        name: field
        for name, field in NVFP4BlockScaling.__dataclass_fields__.items()
        if name != "nvfp4_4over6"
    }
    monkeypatch.setattr(NVFP4BlockScaling, "__dataclass_fields__", fields)
    with pytest.raises(InputError, match=r"no NVFP4BlockScaling with nvfp4_4over6\. Install"):
        apply_recipe(te_model(), "nvfp4-rl", backend="te")
    apply_recipe(te_model(), "nvfp4-rl")
    assert "triton back end: This TransformerEngine has no" in caplog.text


def test_megatron_s_own_recipes_cannot_change_a_linear_afterwards():
    model = te_model()
    plan = apply_recipe(model, "nvfp4-rl")
    model.decoder.layers[2].mlp.experts.linear_fc2.finish_init(None)
    assert_follows_plan(model, plan)

    model = te_model()
    apply_recipe(model, "nvfp4-rl")
    model.config.fp8 = "e4m3"
    with pytest.raises(RunError, match=r"of layer 0 was changed"):
        model(TOKENS, None, None)


def test_a_reference_model_can_share_the_config():
    model = te_model()
    apply_recipe(model, "nvfp4-rl")
    other = type(model)(model.config, model.transformer_layer_spec, 131, 16, position_embedding_type="rope")
    other.load_state_dict(model.state_dict())
    assert_follows_plan(other, apply_recipe(other, "nvfp4-rl"))


def test_the_config_which_hosts_save_is_left_as_it_was():
    model = te_model()
    before = [dict(vars(config)) for config in configs_of(model)]
    apply_recipe(model, "nvfp4-rl", backend="te")
    assert [vars(config) for config in configs_of(model)] == before


@pytest.mark.parametrize("grouped", [True, False])
@torch.no_grad()
def test_a_forward_sees_the_present_weights_and_only_fixed_weights_reuses_them(grouped):
    models = {}
    for backend in ("te", "reference"):
        options = {"use_cpu_initialization": True, "bias_activation_fusion": False}
        [models[backend]] = megatron_model(config_of("qwen2_moe"), moe_grouped_gemm=grouped, **options)
        apply_recipe(models[backend], "nvfp4-rl", backend=backend)

    def weights_quantized(scope):
        for name, parameter in (pair for model in models.values() for pair in model.named_parameters()):
            parameter.data *= -2 if ".experts." in name else 1
        QUANTIZED.clear()
        with scope:
            for _ in range(3):
                assert torch.equal(*(model(TOKENS, None, None) for model in models.values()))
        return sum(isinstance(tensor, torch.nn.Parameter) for tensor in QUANTIZED)

    scopes = [nullcontext(), fixed_weights(models["te"]), fixed_weights(models["te"]), nullcontext()]
    assert list(map(weights_quantized, scopes)) == [48, 16, 16, 48]


@pytest.mark.parametrize("tokens", [1, 11])
@torch.no_grad()
def test_dense_linears_take_any_number_of_tokens(tokens, tmp_path):
    (tmp_path / "recipe.yaml").write_text(TWO_SETTINGS)
    logits = []
    for backend in ("reference", "te"):
        model = te_model(bias_activation_fusion=False)
        apply_recipe(model, tmp_path / "recipe.yaml", backend=backend)
        PRODUCTS.clear()
        logits.append(model(TOKENS[:1, :tokens], None, None))
    assert torch.equal(*logits)
    assert {product.rows % 32 for product in PRODUCTS if product.recipe} == {0}


def test_a_variable_chooses_the_back_end(monkeypatch, caplog):
    monkeypatch.setenv("MEGATRON_NVFP4_BACKEND", "triton")
    apply_recipe(te_model(), "nvfp4-rl")
    assert "triton back end: it was asked for in MEGATRON_NVFP4_BACKEND" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{}, {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}],
    ids=["kept", "recomputed"],
)
def test_gradients_over_two_microbatches_are_the_reference_back_end_s(options, tmp_path):
    (tmp_path / "recipe.yaml").write_text(TWO_SETTINGS)
    gradients = []
    for backend in ("reference", "te"):
        model = te_model(bias_activation_fusion=False, **options)
        apply_recipe(model, tmp_path / "recipe.yaml", backend=backend)
        with fixed_weights(model):
            for tokens in (TOKENS[:1, :11], TOKENS[1:]):
                model(tokens, None, None).float().logsumexp(-1).sum().backward()
        gradients.append({name: parameter.grad.float() for name, parameter in model.named_parameters()})
    for name, expected in gradients[0].items():
        assert (gradients[1][name] - expected).norm() <= 0.02 * expected.norm(), name
