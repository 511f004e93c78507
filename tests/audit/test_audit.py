"""Each test starts from settings that agree, and makes one slip."""

import base64
import re
from dataclasses import replace
from itertools import permutations

import pytest
import yaml

from megatron_nvfp4 import load_recipe
from megatron_nvfp4.audit import audit
from megatron_nvfp4.models import describe_model
from tests.models.configs import deep_config
from tests.recipe.files import with_rules
from tests.targets.cases import emitted, found, launch_from, run_audit, write_checkpoint_json

TRAINER, ENGINE = emitted("megatron"), emitted("sglang")


def without(settings, name, *, values=1):
    at = settings.args.index(name)
    return replace(settings, args=settings.args[:at] + settings.args[at + 1 + values :])


def plus(settings, flags):
    return replace(settings, args=settings.args + flags.split())


def edited_file(edit):
    content = yaml.safe_load(TRAINER.files["te_precision.yaml"])
    edit(content)
    return replace(TRAINER, files={"te_precision.yaml": yaml.safe_dump(content, sort_keys=False)})


@pytest.fixture
def checkpoint(tmp_path):
    return [write_checkpoint_json(tmp_path / "checkpoint")]


def test_two_files_of_variables_that_agree_have_no_findings(tmp_path):
    report = run_audit(tmp_path, TRAINER.env, ENGINE.env)
    assert report.findings == [] and any("--checkpoint" in note for note in report.notes)


@pytest.mark.parametrize(
    ("changes", "check", "expected"),
    [
        (
            {"NVTE_NVFP4_4OVER6_E4M3_USE_256": None, "FLASHINFER_NVFP4_4OVER6_E4M3_USE_256": None},
            "activation-four-over-six-bound",
            r"256 in the trainer .* 448 in the sampler .*Set FLASHINFER_NVFP4_4OVER6_E4M3_USE_256=1",
        ),
        (
            {"NVTE_NVFP4_4OVER6_E4M3_USE_256": "weights"},
            "activation-four-over-six-bound",
            "448 in the trainer",
        ),
        (
            {"FLASHINFER_NVFP4_4OVER6_ERR_MODE": None},
            "activation-four-over-six-error-mode",
            "MSE in .* MAE in",
        ),
        (
            {"NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH": "1"},
            "activation-four-over-six-fast-error",
            "on in the trainer",
        ),
        ({"NVTE_NVFP4_4OVER6": "weights"}, "activation-four-over-six", "off in the trainer"),
        ({"FLASHINFER_NVFP4_4OVER6": "true"}, "variable-value", "accepts only 1"),
        ({"NVTE_NVFP4_4OVER6": "ALL"}, "variable-value", "exactly one of none, weights"),
        (
            {"SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION": None},
            "activation-scales",
            "per_tensor in the sampler",
        ),
        ({"NVTE_NVFP4_ROW_SCALED_ACTIVATION": None}, "activation-scales", "per_tensor in the trainer"),
        ({"FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH": None}, "quantizer-fast-math", "on in the sampler"),
        ({"NVTE_USE_FAST_MATH": "1"}, "quantizer-fast-math", "on in the trainer"),
        ({"NVTE_NVFP4_DISABLE_2D_QUANTIZATION": None}, "weight-blocks", "16x16 in the trainer"),
        ({"NVTE_NVFP4_DISABLE_RHT": None}, "hadamard", "DISABLE_RHT=1"),
        ({"NVTE_BACKWARD_OVERRIDE": None}, "quantized-backward", "NVTE_BACKWARD_OVERRIDE=dequantized"),
    ],
)
def test_a_slip_in_the_variables(changes, check, expected, tmp_path):
    env = TRAINER.env | ENGINE.env | changes
    assert re.search(expected, found(run_audit(tmp_path, env, env))[check])


@pytest.mark.parametrize(("present", "wanted"), [*permutations(["none", "weights", "activations", "all"], 2)])
def test_the_fixes_for_weights_and_activations_name_one_scope(present, wanted, tmp_path):
    search = "off" if wanted == "none" else f"{{apply_to: {wanted}}}"
    recipe = with_rules(tmp_path, precision=f"{{four_over_six: {search}}}")
    report = run_audit(tmp_path, TRAINER.env | {"NVTE_NVFP4_4OVER6": present}, recipe=recipe)
    assert set(re.findall(r"Set NVTE_NVFP4_4OVER6=(\w+)", " ".join(found(report).values()))) == {wanted}


def test_spellings_that_the_libraries_accept_are_no_slip(tmp_path):
    changes = {
        "FLASHINFER_NVFP4_4OVER6_ERR_MODE": "mse",
        "SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION": "True",
    }
    assert run_audit(tmp_path, TRAINER.env, ENGINE.env | changes).findings == []


def test_an_empty_file_means_defaults_and_a_missing_one_unknown(tmp_path):
    assert "activation-scales" in found(run_audit(tmp_path, TRAINER.env, ""))
    assert run_audit(tmp_path, TRAINER.env).findings == []


def test_a_misspelt_variable_is_pointed_out(tmp_path):
    env = ENGINE.env | {"FLASHINFER_NVFP4_4OVER6_ERR_MODE": None, "FLASHINFER_NVFP4_4OVER6_ERROR_MODE": "MSE"}
    assert "_ERR_MODE" in found(run_audit(tmp_path, rollout=env), "warning")["variable-name"]


def test_sides_that_agree_with_each_other_can_differ_from_the_recipe(tmp_path):
    report = run_audit(tmp_path, TRAINER, ENGINE, recipe=load_recipe("nvfp4-rl-no-dequantized-backward"))
    assert list(found(report)) == ["backward-pass"]
    assert "Set NVTE_BACKWARD_OVERRIDE=high_precision" in found(report)["backward-pass"]


@pytest.mark.parametrize(
    "assignments",
    [
        "".join(f"os.environ[{name!r}] = {value!r}\n" for name, value in TRAINER.env.items()),
        f"ENV = {TRAINER.env!r}\nos.environ.update(ENV)\n",
    ],
    ids=["items", "update"],
)
def test_variables_set_after_the_import_are_ignored(assignments, tmp_path):
    def errors(script):
        launches = {
            "trainer": launch_from(tmp_path, script, "train.py"),
            "rollout": launch_from(tmp_path, ENGINE),
        }
        return found(audit(describe_model(deep_config()), **launches))

    assert errors(f"import os\n{assignments}import megatron.core") == {}
    late = errors(f"import os\nfrom megatron.core import mpu\n{assignments}")
    assert "NVTE_NVFP4_4OVER6 (line" in late["set-after-import"] and "activation-scales" in late


def test_recipe_attrs_reach_some_fields_and_not_others(tmp_path):
    def with_attributes(**attributes):
        return edited_file(
            lambda file: file["configs"]["nvfp4"]["training_recipe"].update(recipe_attrs=attributes)
        )

    trainer = with_attributes(disable_2d_quantization=True, nvfp4_4over6_err_mode="MSE")
    assert run_audit(tmp_path, trainer, ENGINE).findings == []
    env = {name: value for name, value in TRAINER.env.items() if "2D" not in name and "ERR_MODE" not in name}
    assert set(found(run_audit(tmp_path, replace(trainer, env=env), ENGINE))) == {
        "recipe-attrs",
        "weight-blocks",
    }


def test_layer_globs_are_local_to_a_pipeline_stage(tmp_path, checkpoint):
    tail = {"type": "glob", "enabled": True, "pattern": "decoder.layers.4[0-7].*", "config": "bf16"}
    trainer = edited_file(lambda file: file.update(matchers={"tail": tail, **file["matchers"]}))
    trainer = plus(trainer, "--num-layers-at-end-in-bf16 0")

    def report(flags):
        return run_audit(tmp_path, plus(trainer, flags), checkpoint_paths=checkpoint)

    assert report("--pipeline-model-parallel-size 1").findings == []
    assert [(each.severity, each.check) for each in report("").findings] == [("warning", "layer-globs")]
    errors = found(report("--pipeline-model-parallel-size 2"))
    assert "layer-globs" in errors and "layers 40-47: NVFP4 in the trainer" in errors["layer-map"]


def test_an_omitted_start_count_is_one(tmp_path, checkpoint):
    report = run_audit(
        tmp_path, without(TRAINER, "--num-layers-at-start-in-bf16"), checkpoint_paths=checkpoint
    )
    assert "routed_experts in layer 0: BF16 in the trainer, but NVFP4" in found(report)["layer-map"]
    assert "is omitted" in found(report, "warning")["bf16-ends"]


def test_without_a_catch_all_shared_and_dense_mlps_inherit_nvfp4(tmp_path):
    shapes = describe_model(deep_config(mlp_only_layers=[5]))
    trainer = edited_file(lambda file: file["matchers"].pop("everything_else"))
    alone = run_audit(tmp_path, trainer, shapes=shapes)
    assert not found(alone) and "dense_mlp in layer 5" in found(alone, "warning")["inherited-format"]
    message = found(run_audit(tmp_path, trainer, shapes=shapes, recipe=load_recipe("nvfp4-rl")))["layer-map"]
    assert "attention in layers 0-39; shared_experts in layers 0-4, 6-39; dense_mlp in layer 5" in message


def test_a_glob_meant_for_routed_experts_can_catch_shared_ones(tmp_path):
    trainer = edited_file(
        lambda file: file["matchers"]["mlp_experts_linear_fc1"].update(pattern="*.linear_fc1")
    )
    assert "shared_experts.fc1" in found(run_audit(tmp_path, trainer), "warning")["inherited-format"]


def test_matchers_without_enabled_are_dropped(tmp_path, checkpoint):
    trainer = edited_file(lambda file: file["matchers"]["mlp_experts_linear_fc2"].pop("enabled"))
    errors = found(run_audit(tmp_path, trainer, checkpoint_paths=checkpoint))
    assert re.search(
        r"te_precision.yaml:\d+: matchers.mlp_experts_linear_fc2: .*enabled: true", errors["matcher-disabled"]
    )
    assert "routed_experts.fc2 in layers 0-39: BF16 in the trainer" in errors["layer-map"]


def test_an_override_can_quantize_the_bf16_tail_again(tmp_path, checkpoint):
    forced = {"override_nonquantized_autocast": True}
    trainer = edited_file(lambda file: file["configs"]["nvfp4"]["training_recipe"].update(forced))
    assert "layers 40-47" in found(run_audit(tmp_path, trainer, checkpoint_paths=checkpoint))["layer-map"]


def test_a_precision_file_without_flags_leaves_only_the_ends_in_doubt(tmp_path, checkpoint):
    path = tmp_path / "precision.yml"
    path.write_text(TRAINER.files["te_precision.yaml"])
    report = run_audit(tmp_path, TRAINER.env, precision_file=path, checkpoint_paths=checkpoint)
    assert (
        not found(report)
        and "start-in-bf16 0 --num-layers-at-end-in-bf16 8" in found(report, "warning")["bf16-ends"]
    )
    hole = write_checkpoint_json(
        tmp_path / "hole", ignore=["lm_head", "*self_attn*", "*shared*", "*.20.mlp.experts"]
    )
    assert "layer 20" in found(run_audit(tmp_path, precision_file=path, checkpoint_paths=[hole]))["layer-map"]


@pytest.mark.parametrize(
    ("trainer", "engine", "check"),
    [
        (plus(TRAINER, "--expert-tensor-parallel-size 2"), ENGINE, "expert-tensor-parallel"),
        (
            plus(without(TRAINER, "--expert-tensor-parallel-size"), "--tensor-model-parallel-size=4"),
            ENGINE,
            "expert-tensor-parallel",
        ),
        (TRAINER, plus(ENGINE, "--tp-size 4"), "expert-tensor-parallel"),
        (TRAINER, plus(ENGINE, "--moe-runner-backend marlin"), "moe-backend"),
        (TRAINER, plus(ENGINE, "--moe-runner-backend flashinfer_cutlass"), "moe-backend"),
        (TRAINER, plus(ENGINE, "--enforce-shared-experts-fusion"), "shared-expert-fusion"),
        (TRAINER, replace(emitted("vllm", "nvfp4-rl-vllm"), env=ENGINE.env), "vllm-four-over-six"),
        (without(TRAINER, "--fp4-format"), ENGINE, "no-global-format"),
        (without(TRAINER, "--first-last-layers-bf16", values=0), ENGINE, "bf16-ends"),
        (without(emitted("miles", plugin=True), "--custom-megatron-init-path"), ENGINE, "plugin-hook"),
        (plus(TRAINER, "--fp4-param-gather"), ENGINE, "param-gather"),
        (plus(TRAINER, "--num-layers 96"), ENGINE, "layer-count"),
        (plus(without(TRAINER, "--moe-grouped-gemm", values=0), "--num-experts 4"), ENGINE, "layer-map"),
        (emitted("megatron", "bf16"), ENGINE, "layer-map"),
        (emitted("megatron", "nvfp4-w4a16", plugin=True), ENGINE, "activation-scales"),
        (
            edited_file(lambda file: file["configs"]["nvfp4"].update(evaluation_recipe={})),
            ENGINE,
            "evaluation-recipe",
        ),
    ],
)
def test_a_slip_in_the_flags(trainer, engine, check, tmp_path):
    assert check in found(run_audit(tmp_path, trainer, engine))


@pytest.mark.parametrize(
    "command", ["python -m megatron_nvfp4 run --recipe {} train.py", "train --nvfp4-recipe={}"]
)
def test_a_trainer_under_the_plugin_follows_its_recipe(command, tmp_path):
    assert run_audit(tmp_path, command.format("nvfp4-rl"), ENGINE).findings == []
    assert set(found(run_audit(tmp_path, command.format("nvfp4-rl-vllm"), ENGINE))) == {
        "activation-four-over-six"
    }


def test_vllm_needs_its_per_token_override(tmp_path):
    trainer, engine = (emitted(target, "nvfp4-rl-vllm") for target in ("megatron", "vllm"))
    errors = found(run_audit(tmp_path, trainer, without(engine, "--quantization-config")))
    assert "nvfp4_per_token" in errors["activation-scales"]


def test_an_omitted_kv_dtype_follows_the_checkpoint(tmp_path):
    paths = [write_checkpoint_json(tmp_path / "fp8", kv_cache_scheme={"num_bits": 8, "type": "float"})]
    assert run_audit(tmp_path, rollout=ENGINE, checkpoint_paths=paths).findings == []
    assert "kv-cache" in found(
        run_audit(tmp_path, rollout=without(ENGINE, "--kv-cache-dtype"), checkpoint_paths=paths)
    )
    assert "kv-cache" in found(run_audit(tmp_path, rollout=ENGINE.env, checkpoint_paths=paths), "warning")


def test_online_weights_are_an_error_for_a_trainer_and_a_warning_for_serving(tmp_path):
    online = emitted("sglang-online")
    assert (
        "fixed by nvfp4_online" in found(run_audit(tmp_path, TRAINER, online))["weight-four-over-six-bound"]
    )
    serving = run_audit(tmp_path, rollout=online, recipe=load_recipe("nvfp4-rl"))
    assert not found(serving) and "weight-four-over-six-bound" in found(serving, "warning")

    trainer, engine = (emitted(target, "nvfp4-rl-online") for target in ("megatron", "sglang-online"))
    for sides in ((trainer, engine), (trainer.env, engine.env)):
        assert [(each.severity, each.check) for each in run_audit(tmp_path, *sides).findings] == [
            ("warning", "online-rounding")
        ]
    forgotten = replace(engine, env=engine.env | {"SGLANG_FP4_IGNORED_LAYERS": "model.layers.4*"})
    assert "layers 40-47" in found(run_audit(tmp_path, trainer, forgotten))["layer-map"]


def test_miles_and_nemo_rl_command_lines_give_both_sides(tmp_path, checkpoint):
    inline = base64.b64encode(TRAINER.files["te_precision.yaml"].encode()).decode()
    miles = plus(replace(emitted("miles"), files={}), f"--te-precision-config-file base64:{inline}")
    slipped = plus(miles, "--rollout-num-gpus-per-engine 2 --sglang-tp-size 1 --num-layers-at-end-in-bf16 7")
    errors = found(run_audit(tmp_path, slipped, slipped, checkpoint_paths=checkpoint))
    assert set(errors) == {"expert-tensor-parallel", "layer-map"}

    nemo = plus(
        emitted("nemo-rl", "nvfp4-baseline"), "policy.megatron_cfg.env_vars.NVTE_NVFP4_4OVER6=weights"
    )
    assert set(found(run_audit(tmp_path, nemo, nemo))) == {"weight-four-over-six"}


def test_an_audit_of_nothing_says_so(tmp_path):
    assert "no-input" in found(run_audit(tmp_path, recipe=load_recipe("nvfp4-rl")), "warning")


def test_only_routed_experts_get_per_token_scales_in_an_engine(tmp_path):
    recipe = with_rules(tmp_path, "{layers: 0-39, modules: shared_experts, precision: nvfp4}")
    paths = [write_checkpoint_json(tmp_path / "checkpoint", recipe)]
    report = run_audit(tmp_path, emitted("megatron", recipe), ENGINE, checkpoint_paths=paths)
    assert "shared_experts in layers 0-39" in found(report, "warning")["static-scale"]


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("miles_qwen3_30b_nvfp4", "Qwen3-30B-A3B"),
        ("miles_glm5_nvfp4", "GLM-5"),
        ("nemo_rl_pr3566_early", "Qwen3-30B-A3B"),
        ("bridge_nemotronh_te_quant", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    ],
)
def test_real_precision_files(name, model, outside_data, tmp_path):
    inputs = {
        "shapes": describe_model(outside_data / "model-configs" / f"{model}.json"),
        "precision_file": outside_data / "te-precision" / f"{name}.yaml",
    }
    assert not found(run_audit(tmp_path, TRAINER.env, ENGINE.env, **inputs))
    # Bridge's is a pre-training recipe, which quantizes more than routed experts.
    errors = found(run_audit(tmp_path, recipe=load_recipe("nvfp4-rl"), **inputs))
    assert set(errors) == ({"layer-map"} if name.startswith("bridge") else set())
