import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_nvfp4 import InputError, load_recipe
from megatron_nvfp4.audit import audit
from megatron_nvfp4.audit.checkpoint import tensors as checkpoint_tensors
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.planning import precision_of
from megatron_nvfp4.targets.checkpoint import checkpoint_metadata
from tests.models.configs import deep_config, small_config
from tests.targets.cases import deep_model, emitted, found, run_audit, write_checkpoint_json

SHAPES = describe_model(small_config("qwen2_moe", num_hidden_layers=4))
EXPERT = "model.layers.2.mlp.experts.3"


def audit_tensors(folder, edit=lambda tensors: None, **inputs):
    plan, tensors = plan_model("nvfp4-rl", SHAPES), {}
    for linear in SHAPES.linears:
        for name in map(linear.name_of, range(linear.copies)):
            rows, columns = linear.rows, linear.columns
            tensors[f"{name}.weight"] = torch.zeros(rows, columns, dtype=torch.bfloat16)
            if precision_of(plan, linear).quantized:
                tensors[f"{name}.weight"] = torch.full((rows, columns // 2), 0x7F, dtype=torch.uint8)
                tensors[f"{name}.weight_scale"] = torch.full((rows, columns // 16), 448).to(
                    torch.float8_e4m3fn
                )
                tensors[f"{name}.weight_scale_2"] = torch.tensor(
                    0.5 if linear.module.endswith("fc1") else 0.25
                )
                tensors[f"{name}.input_scale"] = torch.tensor(1.0)
    edit(tensors)
    write_checkpoint_json(folder, shapes=SHAPES)
    # Gate and up may lie in different files.
    for shard, in_first in enumerate((True, False)):
        part = {name: tensor for name, tensor in tensors.items() if ("up_proj" in name) == in_first}
        save_file(part, folder / f"model-{shard}.safetensors")
    return run_audit(folder, shapes=SHAPES, checkpoint_paths=[folder], **inputs)


def test_a_sound_checkpoint_has_no_findings(tmp_path):
    assert audit_tensors(tmp_path, recipe=load_recipe("nvfp4-rl")).findings == []


def poison(tensors):
    tensors[f"{EXPERT}.down_proj.weight_scale"][-1, -1] = float("nan")


@pytest.mark.parametrize(
    ("edit", "check", "where"),
    [
        (lambda t: t[f"{EXPERT}.up_proj.weight_scale_2"].mul_(2), "fused-scales", f"{EXPERT}.gate_proj and"),
        (poison, "nan-scale", f"{EXPERT}.down_proj.weight_scale"),
        (lambda t: t[f"{EXPERT}.down_proj.weight_scale_2"].fill_(float("inf")), "nan-scale", EXPERT),
        (lambda t: t.pop(f"{EXPERT}.down_proj.weight"), "stored-type", "routed_experts.fc2 in layer 2"),
        (lambda t: t[f"{EXPERT}.down_proj.weight"].resize_(4, 4), "stored-type", "another shape"),
        (lambda t: t.pop(f"{EXPERT}.up_proj.weight_scale"), "stored-type", "lacks weight_scale"),
        (lambda t: t[f"{EXPERT}.up_proj.weight_scale"].resize_(4, 1), "stored-type", "block scales of the"),
        (
            lambda t: t.update({"lm_head.weight": t["lm_head.weight"].byte()}),
            "stored-type",
            "packed, lm_head",
        ),
        (
            lambda t: t.update({f"{EXPERT}.up_proj.weight": t["lm_head.weight"].clone()}),
            "stored-type",
            "BF16",
        ),
    ],
)
def test_damaged_tensors(edit, check, where, tmp_path):
    errors = found(audit_tensors(tmp_path, edit))
    assert list(errors) == [check] and where in errors[check]


def test_a_large_checkpoint_is_sampled_and_says_so_unless_thorough(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_tensors, "SCALE_BYTES_SCANNED", 128)
    sampled = audit_tensors(tmp_path, poison)
    assert not found(sampled) and any("--thorough" in note for note in sampled.notes)
    assert "nan-scale" in found(audit_tensors(tmp_path, poison, thorough=True))


def test_a_truncated_file_is_bad_input(tmp_path):
    audit_tensors(tmp_path)
    shard = tmp_path / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"model-1.safetensors is truncated"):
        audit(SHAPES, checkpoint_paths=[tmp_path])


def test_input_scales_may_be_absent_only_under_per_token_scales(tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]

    assert "no input_scale" in found(audit_tensors(tmp_path, drop))["checkpoint-label"]
    assert not found(audit_tensors(tmp_path, drop, rollout=emitted("sglang", shapes=SHAPES)))


@pytest.mark.parametrize(
    ("exported", "changes", "recipe", "expected"),
    [
        ("nvfp4-w4a16", {"quant_algo": "NVFP4"}, None, "exported under nvfp4-w4a16"),
        ("nvfp4-rl", {"megatron_nvfp4": None}, "nvfp4-w4a16", "BF16 in the recipe"),
        (
            "nvfp4-rl",
            {"config_groups": {"group_0": {"weights": {"num_bits": 4}}}},
            None,
            "no input_activations",
        ),
        ("nvfp4-w4a16", {}, "nvfp4-rl", "labelled weights-only"),
    ],
)
def test_the_label_must_say_whether_activations_are_quantized(exported, changes, recipe, expected, tmp_path):
    paths = [write_checkpoint_json(tmp_path, exported, **changes)]
    report = run_audit(tmp_path, checkpoint_paths=paths, recipe=recipe and load_recipe(recipe))
    assert expected in found(report)["checkpoint-label"]


def test_weights_exported_under_another_recipe(tmp_path):
    paths = [write_checkpoint_json(tmp_path, "nvfp4-rl-no-four-over-six")]
    assert set(found(run_audit(tmp_path, emitted("megatron"), checkpoint_paths=paths))) == {
        "weight-four-over-six"
    }


def exclusions():
    return checkpoint_metadata(plan_model("nvfp4-rl", deep_model()), deep_model()).quantization_config[
        "ignore"
    ]


def test_a_shared_expert_that_the_converter_did_not_spare(tmp_path):
    paths = [write_checkpoint_json(tmp_path, ignore=[name for name in exclusions() if "shared" not in name])]
    errors = found(run_audit(tmp_path, emitted("megatron"), checkpoint_paths=paths))
    assert "shared_experts in layers 0-47: BF16 in the trainer, but NVFP4" in errors["layer-map"]


@pytest.mark.parametrize(("target", "layers"), [("sglang", "layer 1:"), ("vllm", "layers 1, 10-19:")])
def test_each_engine_reads_exclusions_in_its_own_way(target, layers, tmp_path):
    entry = "model.layers.1" if target == "vllm" else "model.layers.1.*"
    paths = [write_checkpoint_json(tmp_path, "nvfp4-rl-vllm", ignore=[*exclusions(), entry])]
    sides = emitted("megatron", "nvfp4-rl-vllm"), emitted(target, "nvfp4-rl-vllm")
    report = run_audit(tmp_path, *sides, checkpoint_paths=paths)
    assert f"routed_experts in {layers}" in found(report)["layer-map"]
    assert ("exclusions" in found(report, "warning")) == (target == "vllm")


def test_the_two_json_files_must_agree_and_either_finds_the_other(tmp_path):
    write_checkpoint_json(tmp_path)
    other = checkpoint_metadata(plan_model("nvfp4-baseline", deep_model()), deep_model())
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(other.hf_quant_config))
    for path in (tmp_path, tmp_path / "config.json", tmp_path / "hf_quant_config.json"):
        assert "layers 40-47" in found(audit(deep_model(), checkpoint_paths=[path]))["checkpoint-files"]


def test_a_checkpoint_of_another_model(tmp_path):
    report = audit(SHAPES, recipe=load_recipe("mxfp8"), checkpoint_paths=[write_checkpoint_json(tmp_path)])
    assert list(found(report)) == ["other-model"]


@pytest.mark.parametrize(
    ("name", "beyond_the_recipe"),
    [
        ("DeepSeek-V3.1", "attention.proj in layers 0-60"),
        ("GLM-5", "shared_experts in layers 3-77"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B", "mixer in layers 0, 2, 7,"),
        ("Qwen3.6-35B-A3B", "attention in layers 3, 7,"),
    ],
)
def test_real_checkpoints(name, beyond_the_recipe, outside_data):
    config = outside_data / "nvfp4-checkpoints" / f"{name}-NVFP4.config.json"
    shapes = describe_model(config)
    assert [(each.severity, each.check) for each in audit(shapes, checkpoint_paths=[config]).findings] == [
        ("warning", "kv-cache")
    ]
    against = audit(shapes, checkpoint_paths=[config], recipe=load_recipe("nvfp4-rl"))
    assert beyond_the_recipe in found(against)["layer-map"]


STATIC = {"rollout": "vllm serve m --moe-backend cutlass --kv-cache-dtype bfloat16"}


@pytest.mark.parametrize("value", [None, 0.0, -1.0, float("inf"), float("nan")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_input_scale_that_calibration_left_unusable(value, dtype, tmp_path):
    def spoil(tensors):
        tensors |= {name: tensors[name].to(dtype) for name in tensors if name.endswith("input_scale")}
        scale = tensors.pop(f"{EXPERT}.down_proj.input_scale")
        tensors |= {} if value is None else {f"{EXPERT}.down_proj.input_scale": scale.fill_(value)}

    message = found(audit_tensors(tmp_path, spoil, **STATIC))["input-scale"]
    assert message.startswith(f"{EXPERT}.down_proj.input_scale is")
    for plugin, findings in ((False, [("warning", "input-scale")]), (True, [])):
        report = audit_tensors(tmp_path, spoil, rollout=emitted("sglang", shapes=SHAPES, plugin=plugin))
        assert [(each.severity, each.check) for each in report.findings] == findings


def write_index(folder):
    places = {name: path.name for path in folder.glob("*.safetensors") for name in load_file(path)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def audit_folder(folder):
    return audit(SHAPES, checkpoint_paths=[folder])


def test_a_file_or_tensor_that_the_index_names_must_be_there(tmp_path):
    audit_tensors(tmp_path)
    write_index(tmp_path)
    audit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    assert "lacks lm_head.weight" in found(audit_folder(tmp_path))["missing-shard"]
    (tmp_path / "model-1.safetensors").unlink()
    [(check, message)] = found(audit_folder(tmp_path)).items()
    assert check == "missing-shard" and "model-1.safetensors" in message


def test_without_an_index_numbers_show_what_is_missing(tmp_path):
    def drop_last_layer(tensors):
        for name in [name for name in tensors if ".layers.3." in name]:
            del tensors[name]

    assert "no tensor of layer 3" in found(audit_tensors(tmp_path, drop_last_layer))["missing-shard"]
    audit_tensors(tmp_path)
    for shard in range(2):
        (tmp_path / f"model-{shard}.safetensors").rename(tmp_path / f"m-0{shard + 1}-of-03.safetensors")
    assert "m-03-of-03.safetensors" in found(audit_folder(tmp_path))["missing-shard"]


def test_a_file_outside_the_index_is_named_and_not_read(tmp_path):
    audit_tensors(tmp_path)
    write_index(tmp_path)
    save_file({f"{EXPERT}.up_proj.weight": torch.zeros(2, 2)}, tmp_path / "model.safetensors")
    [finding] = audit_folder(tmp_path).findings
    assert (finding.severity, finding.check) == ("warning", "stray-files")
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "More than one file" in found(audit_folder(tmp_path), "warning")["stray-files"]


@pytest.mark.parametrize(("engine", "severity"), [("vllm", "error"), ("sglang", "warning")])
def test_a_router_that_is_not_excluded(engine, severity, tmp_path):
    ignore = [name for name in exclusions() if not name.endswith(".7.mlp.gate")]
    paths = [write_checkpoint_json(tmp_path, "nvfp4-rl-vllm", ignore=ignore)]
    shapes = describe_model(deep_config() | {"model_type": "qwen3_moe"})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "qwen3_moe"}))
    report = run_audit(
        tmp_path, rollout=emitted(engine, "nvfp4-rl-vllm"), checkpoint_paths=paths, shapes=shapes
    )
    assert "mlp.gate in layer 7" in found(report, severity)["not-excluded"]


@pytest.mark.parametrize(
    ("family", "stored", "spared", "flags", "severity"),
    [
        ("glm4_moe", "model.layers.2.mlp.experts.0.up_proj", "model.layers.2.", "-sc '{}'", "error"),
        ("glm4_moe", "model.layers.2.self_attn.o_proj", "model.layers.2.", "", "warning"),
        ("qwen3_next", "mtp.layers.0.self_attn.o_proj", "mtp", "--spec-method mtp", "error"),
        ("qwen3_5_moe", "model.visual.blocks.0.attn.proj", "model.visual", "", "warning"),
    ],
)
def test_a_bf16_mtp_layer_or_tower_that_is_not_excluded(family, stored, spared, flags, severity, tmp_path):
    config = small_config(
        family.replace("5_moe", "5_moe_text"), num_hidden_layers=2, num_nextn_predict_layers=1
    )
    shapes = describe_model({"model_type": family, "text_config": config} if "visual" in stored else config)
    save_file({f"{stored}.weight": torch.zeros(2, 2, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")

    def report(**changes):
        paths = [write_checkpoint_json(tmp_path, "nvfp4-baseline", shapes, **changes)]
        return run_audit(tmp_path, rollout=f"vllm serve m {flags}", shapes=shapes, checkpoint_paths=paths)

    assert all(finding.check != "not-excluded" for finding in report().findings)
    ignore = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    unspared = report(ignore=[name for name in ignore if not name.startswith(spared)])
    assert spared.rstrip(".") in found(unspared, severity)["not-excluded"]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_an_engine_under_the_plugin_follows_the_checkpoint_and_needs_no_variables(engine, tmp_path):
    def errors(exported, **changes):
        paths = [write_checkpoint_json(tmp_path, exported, **changes)]
        return run_audit(tmp_path, emitted("megatron"), emitted(engine, plugin=True), checkpoint_paths=paths)

    assert errors("nvfp4-rl").findings == []
    assert list(found(errors("nvfp4-rl-vllm"))) == ["plugin-checkpoint", "activation-four-over-six"]
    assert list(found(errors("nvfp4-rl", megatron_nvfp4=None))) == ["plugin-checkpoint"]
