import argparse
import json
import subprocess
from pathlib import PurePath

import pytest

from megatron_nvfp4 import InputError, load_recipe
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.planning import precision_of
from megatron_nvfp4.recipe.loading import recipe_from_yaml, shipped_recipes
from megatron_nvfp4.targets.checkpoint import checkpoint_metadata
from megatron_nvfp4.targets.transformer_engine import process_environment, recipe_arguments
from tests.models.configs import FAMILIES, small_config
from tests.recipe.files import recipe_from, with_rules
from tests.targets.cases import deep_model, emitted, flag, found, run_audit, write_checkpoint_json

HOLE = "{layers: 20, precision: bf16}"


def test_both_sides_get_every_setting_that_they_default_differently():
    assert emitted("megatron").env == {
        "NVTE_NVFP4_DISABLE_RHT": "1",
        "NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING": "1",
        "NVTE_NVFP4_DISABLE_2D_QUANTIZATION": "1",
        "NVTE_NVFP4_ROW_SCALED_ACTIVATION": "1",
        "NVTE_NVFP4_4OVER6": "all",
        "NVTE_NVFP4_4OVER6_E4M3_USE_256": "all",
        "NVTE_NVFP4_4OVER6_ERR_MODE": "MSE",
        "NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH": "0",
        "NVTE_USE_FAST_MATH": "0",
        "NVTE_BACKWARD_OVERRIDE": "dequantized",
    }
    engine = emitted("sglang", engine_gpus=4)
    assert engine.env == {
        "FLASHINFER_NVFP4_4OVER6": "1",
        "FLASHINFER_NVFP4_4OVER6_E4M3_USE_256": "1",
        "FLASHINFER_NVFP4_4OVER6_ERR_MODE": "MSE",
        "FLASHINFER_NVFP4_4OVER6_ERR_USE_FAST_MATH": "0",
        "FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH": "1",
        "TRTLLM_DISABLE_FP4_QUANT_FAST_MATH": "1",
        "SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION": "1",
        "SGLANG_FLASHINFER_CUTEDSL_NVFP4_W4A16": "0",
        "NCCL_CUMEM_ENABLE": "0",
    }
    names = ("--moe-runner-backend", "--tp-size", "--ep-size", "--kv-cache-dtype")
    assert [flag(engine, name) for name in names] == ["flashinfer_trtllm_routed", "4", "4", "bf16"]
    assert "--disable-shared-experts-fusion" in engine.args


def test_transformer_engine_takes_bounds_apart_but_not_error_modes(tmp_path):
    def apart(settings):
        return with_rules(tmp_path, precision=f"{{four_over_six: {{weights: {settings}}}}}")

    assert (
        recipe_arguments(apart("{e4m3_max: 448}").precisions[0])[1]["nvfp4_4over6_e4m3_use_256"]
        == "activations"
    )
    with pytest.raises(InputError, match="one error mode"):
        recipe_arguments(apart("{error: mae}").precisions[0])
    with pytest.raises(InputError, match="one switch for the whole process"):
        process_environment(plan_model(apart("{fast_error: true}"), deep_model()))
    with pytest.raises(InputError, match="weights only"):
        recipe_arguments(load_recipe("nvfp4-w4a16").precisions[0])


@pytest.fixture(scope="module")
def megatron_parser():
    from megatron.training.arguments import add_megatron_arguments

    return add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "nemotron_h"])
@pytest.mark.parametrize(
    ("base", "rules"),
    [
        ("nvfp4-rl", []),
        ("nvfp4-baseline", []),
        ("mxfp8", ["{layers: 0-2, precision: bf16}", "{layers: 3-9, modules: attention, precision: mxfp8}"]),
        ("nvfp4-rl", ["{layers: [4, 7], modules: routed_experts.fc2, precision: bf16}"]),
    ],
)
def test_megatron_reads_flags_and_file_as_the_plan(family, base, rules, megatron_parser, tmp_path):
    from megatron.core.fp8_utils import is_first_last_bf16_layer
    from megatron.core.quantization.utils import get_quant_config_or_none, load_quantization_recipe

    shapes, recipe = describe_model(small_config(family)), with_rules(tmp_path, *rules, base=base)
    settings = emitted("megatron", recipe, shapes, pipeline_stages=1, folder=tmp_path)
    for name, text in settings.files.items():
        (tmp_path / name).write_text(text)
    args = megatron_parser.parse_args([*settings.args, "--num-layers", "12"])
    assert (args.fp4, args.fp8) == ((None, "e4m3") if base == "mxfp8" else ("e2m1", None))
    matchers = load_quantization_recipe(args.te_precision_config_file)

    plan = plan_model(recipe, shapes)
    for linear in (linear for linear in shapes.linears if linear.megatron_path):
        layer = "mtp.layers.0.mtp_model_layer" if linear.mtp else f"decoder.layers.{linear.layer}"
        chosen = get_quant_config_or_none(f"{layer}.{linear.megatron_path}", matchers).config[
            "training_recipe"
        ]
        spared = not linear.mtp and is_first_last_bf16_layer(args, linear.layer)
        assert ("bf16" if spared else next(iter(chosen.values()), "bf16")) == precision_of(
            plan, linear
        ).format


@pytest.mark.parametrize(
    ("target", "recipe", "options", "reason", "nearest"),
    [
        ("vllm", "nvfp4-rl", {}, "4/6 on activations", "nvfp4-rl-vllm"),
        ("nemo-rl", "nvfp4-rl", {}, "without 4/6", "nvfp4-rl-no-four-over-six"),
        ("nemo-rl", "nvfp4-baseline", {"engine_gpus": 2}, "--engine-gpus 1", "bf16"),
        ("megatron", "nvfp4-w4a16", {}, "--plugin", "nvfp4-rl"),
        ("miles", "nvfp4-w4a16", {}, "weights-only", "nvfp4-rl"),
        ("sglang-online", "nvfp4-naive", {}, "per-token", "nvfp4-baseline"),
        ("megatron", HOLE, {}, "Layers 20 .*pipeline stage", "nvfp4-rl"),
        ("miles", HOLE, {"pipeline_stages": 4}, "pipeline stage", "nvfp4-rl"),
        ("nemo-rl", HOLE, {}, "without 4/6", "nvfp4-rl-no-four-over-six"),
        ("megatron", "mxfp8", {"pipeline_stages": 8}, "6 of one pipeline stage", "nvfp4-rl"),
        ("sglang", "{layers: 3, modules: routed_experts.fc2, precision: bf16}", {}, "one kernel", "nvfp4-rl"),
        (
            "sglang",
            "{layers: 3, modules: shared_experts, precision: nvfp4}",
            {},
            "routed experts only",
            "nvfp4-rl",
        ),
    ],
)
def test_refusals_give_the_reason_and_the_nearest_recipe(target, recipe, options, reason, nearest, tmp_path):
    recipe = with_rules(tmp_path, recipe) if recipe.startswith("{") else recipe
    with pytest.raises(InputError, match=f"{reason}.*\nThe nearest recipe that works there is {nearest}.$"):
        emitted(target, recipe, **options)


def test_experts_must_divide_among_an_engines_gpus_and_have_no_bias():
    with pytest.raises(InputError, match="4 experts do not divide among 3 GPUs"):
        emitted("sglang", engine_gpus=3)
    with pytest.raises(InputError, match="biases"):
        emitted("sglang", shapes=describe_model(small_config("gpt_oss")))


def test_the_plugin_takes_what_flags_cannot_express(tmp_path):
    assert emitted("megatron", "nvfp4-w4a16", plugin=True).env == {"MEGATRON_NVFP4_RECIPE": "nvfp4-w4a16"}
    # A user's recipe must not pass for the shipped one whose name it has.
    recipe = recipe_from(tmp_path, f"extends: nvfp4-rl\nrules: [{HOLE}]", "nvfp4-rl.yaml")
    settings = emitted("miles", recipe, plugin=True)
    assert recipe_from_yaml(settings.files[settings.env["MEGATRON_NVFP4_RECIPE"]], "file") == recipe
    assert flag(settings, "--custom-megatron-init-path") == "megatron_nvfp4.hosts.miles_init"
    checkpoint = write_checkpoint_json(tmp_path / "checkpoint", recipe)
    assert run_audit(tmp_path, settings, settings, checkpoint_paths=[checkpoint]).findings == []


def test_online_serving_spares_bf16_layers_and_says_where_it_differs():
    stable, matching = emitted("sglang-online"), emitted("sglang-online", "nvfp4-rl-online")
    assert flag(stable, "--quantization") == "nvfp4_online"
    assert stable.env["SGLANG_FP4_IGNORED_LAYERS"].split(",") == [
        f"model.layers.{n}.mlp.experts" for n in range(40, 48)
    ]
    assert "bound 256, exact error" in stable.warnings[0]
    assert stable.warnings[1:] == matching.warnings and "equal bytes" in matching.warnings[0]


def test_checkpoint_metadata_labels_the_format_and_records_the_recipe(tmp_path):
    shapes = deep_model()
    for name, algorithm in (("nvfp4-rl", "NVFP4"), ("nvfp4-w4a16", "W4A16_NVFP4"), ("mxfp8", "MXFP8")):
        metadata = checkpoint_metadata(plan_model(name, shapes), shapes)
        flat, nested = metadata.quantization_config, metadata.hf_quant_config["quantization"]
        assert (flat["quant_algo"], nested["quant_algo"], nested["exclude_modules"]) == (
            algorithm,
            algorithm,
            flat["ignore"],
        )
        assert recipe_from_yaml(flat["megatron_nvfp4"]["recipe"], "record") == load_recipe(name)
    assert checkpoint_metadata(plan_model("bf16", shapes), shapes) is None

    latent = describe_model(small_config("deepseek_v3", qk_rope_head_dim=16, v_head_dim=32))
    some = with_rules(tmp_path, "{layers: 3, modules: attention, precision: nvfp4}", base="nvfp4-w4a16")
    with pytest.raises(InputError, match="SGLang would take an exclusion of another module"):
        checkpoint_metadata(plan_model(some, latent), latent)


def test_shell_output_keeps_users_text_as_text(tmp_path):
    hostile = "it's $(touch ran) `touch ran` \"\nEND\ntouch ran"
    recipe = recipe_from(tmp_path, f"extends: nvfp4-rl\ndescription: {json.dumps(hostile)}")
    show = 'printf "%s\\0" "$MEGATRON_NVFP4_RECIPE" "${RECIPE_ARGS[@]}"'
    for options in ({"plugin": True}, {"folder": PurePath(hostile)}):
        settings = emitted("megatron", recipe, **options)
        script = settings.to_shell(write_files=True) + show
        printed = subprocess.run(
            ["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True, check=True
        )
        assert printed.stdout.split("\0")[:-1] == [
            settings.env.get("MEGATRON_NVFP4_RECIPE", ""),
            *settings.args,
        ]
        assert all((tmp_path / name).read_text() == text for name, text in settings.files.items())
    assert not (tmp_path / "ran").exists()


PAIRS = [("megatron", "sglang"), ("megatron", "vllm"), ("miles", "miles"), ("nemo-rl", "nemo-rl")]


def audit_what_emit_writes(recipe, shapes, folder):
    """Returns how many pairs of targets accepted the recipe."""
    accepted, loaded = 0, load_recipe(recipe)
    checkpoint = write_checkpoint_json(folder / "checkpoint", loaded, shapes)
    expected = {"static-scale"} if any(p.activations == "per_tensor" for p in loaded.precisions) else set()
    for trainer, sampler in [*PAIRS, (None, "sglang-online")]:
        dense = shapes.model_type == "mixtral" and sampler in ("sglang", "miles")
        per_token = any((p.format, p.activations) == ("nvfp4", "per_token") for p in loaded.precisions)
        own_quantizer = sampler == "miles" and any(p.format == "nvfp4" for p in loaded.precisions)
        warned = expected | ({"miles-quantizer"} if own_quantizer else set())
        warned |= {"static-scale"} if dense and per_token else set()
        try:
            plugin = recipe == "nvfp4-w4a16" and trainer == "megatron"
            sides = [
                trainer and emitted(trainer, loaded, shapes, plugin=plugin),
                emitted(sampler, loaded, shapes),
            ]
        except InputError:
            continue
        accepted += 1
        paths = [] if sampler in ("nemo-rl", "sglang-online") else [checkpoint]
        scripts = [side and side.to_shell(write_files=True) for side in sides]
        report = run_audit(folder, *scripts, shapes, recipe=loaded, checkpoint_paths=paths)
        assert not found(report), (trainer, sampler)
        assert sampler == "sglang-online" or set(found(report, "warning")) == warned, (trainer, sampler)
        # The variables alone say less, and must not be taken for a disagreement.
        assert not found(run_audit(folder, *(side and side.env for side in sides), shapes)), (
            trainer,
            sampler,
        )
    return accepted


# A quantized cache needs the plugin. test_kv_cache.py audits those recipes.
NATIVE_RECIPES = [name for name in shipped_recipes() if "-kv" not in name]


@pytest.mark.parametrize("recipe", NATIVE_RECIPES)
def test_every_shipped_recipe_audits_clean(recipe, tmp_path):
    assert audit_what_emit_writes(recipe, describe_model(small_config("qwen2_moe")), tmp_path) >= 1


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"gpt_oss"}))
def test_every_family_audits_clean(family, tmp_path):
    assert (
        audit_what_emit_writes("nvfp4-rl-no-four-over-six", describe_model(small_config(family)), tmp_path)
        == 5
    )


FRAMEWORKS = ["miles", "nemo-rl", "verl"]


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.parametrize("recipe", ["nvfp4-rl", "nvfp4-w4a16", "mxfp8", "bf16"])
def test_a_framework_with_the_plugin_audits_clean_on_a_bf16_checkpoint(target, recipe, tmp_path):
    settings, checkpoint = emitted(target, recipe, plugin=True, engine_gpus=2), tmp_path / "checkpoint"
    assert settings.env == {"MEGATRON_NVFP4_RECIPE": recipe, "MEGATRON_NVFP4_ROLLOUT": "1"}
    inputs = {"recipe": load_recipe(recipe), "checkpoint_paths": [write_checkpoint_json(checkpoint, "bf16")]}
    script = settings.to_shell(write_files=True)
    assert run_audit(tmp_path, script, script, **inputs).findings == []


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.parametrize(("other", "check"), [("bf16", "layer-map"), ("nvfp4-rl-no-bf16-tail", "layer-map")])
def test_audit_sees_a_recipe_that_reaches_only_one_side(target, other, check, tmp_path):
    sides = [emitted(target, recipe, plugin=True) for recipe in ("nvfp4-rl", other)]
    assert check in found(run_audit(tmp_path, *sides))


@pytest.mark.parametrize("target", ["megatron", "miles", "nemo-rl", "sglang", "sglang-online", "vllm"])
def test_settings_without_the_plugin_say_that_they_need_blackwell(target):
    assert "Blackwell" in " ".join(emitted(target, "nvfp4-rl-no-four-over-six").notes)
    if target != "sglang-online":
        assert "Blackwell" not in " ".join(emitted(target, "nvfp4-rl-no-four-over-six", plugin=True).notes)


def test_mixtral_needs_the_plugin_in_sglang():
    shapes = describe_model(small_config("mixtral"))
    assert "as dense linears" in emitted("sglang", shapes=shapes).warnings[0]
    assert not emitted("sglang", shapes=shapes, plugin=True).warnings


@pytest.mark.slow
@pytest.mark.parametrize("recipe", NATIVE_RECIPES)
def test_every_shipped_recipe_audits_clean_on_real_models(recipe, outside_data, tmp_path):
    models = sorted((outside_data / "model-configs").glob("*.json"))
    assert sum(audit_what_emit_writes(recipe, describe_model(model), tmp_path) > 0 for model in models) >= 9
