"""What `export` writes, from each kind of source."""

import json
import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_nvfp4.checkpoints.export import ExportWarning
from megatron_nvfp4.cli import main
from megatron_nvfp4.numerics import MXFP8, NVFP4, quantize
from megatron_nvfp4.sync import export_checkpoint
from tests.support.models import config_of, save_hugging_face_model
from tests.support.runs import train
from tests.sync.cases import as_bytes, assert_same, random_tensors, save, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

WEIGHTS = NVFP4(four_over_six="mse", e4m3_max=256)
NEMOTRON = {
    "layers_block_type": ["mamba", "moe", "attention", "moe"],
    **dict.fromkeys(["n_routed_experts", "mamba_num_heads", "n_groups"], 4),
    **dict.fromkeys(["moe_intermediate_size", "moe_shared_expert_intermediate_size", "head_dim"], 16),
}
EXPERT = "model.layers.1.mlp.experts.2"


def exported(folder, config, tensors, recipe="nvfp4-rl", **options):
    out = folder.with_suffix(".out")
    export_checkpoint(save(folder, config, tensors), out, recipe, **options)
    return tensors_in(out), json.loads((out / "config.json").read_text())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gate_and_up_are_quantized_as_one(tmp_path, dtype):
    config = config_of("qwen3_moe", moe_intermediate_size=48)
    source = random_tensors(config, dtype)
    source[f"{EXPERT}.up_proj.weight"][0, 0] = 96
    source[f"{EXPERT}.down_proj.weight"].zero_()
    with pytest.warns(ExportWarning, match="inner width 48 is not a multiple of 64"):
        found, written = exported(tmp_path / "model", config, source, shard_bytes=50_000)

    both = quantize(torch.cat([source[f"{EXPERT}.{part}_proj.weight"] for part in ("gate", "up")]), WEIGHTS)
    for part, rows in (("gate", slice(48)), ("up", slice(48, 96))):
        expected = {
            "weight": both.codes[rows],
            "weight_scale": both.scales[rows].view(torch.float8_e4m3fn),
            "weight_scale_2": torch.tensor(96 / 1536),
            "input_scale": torch.tensor(1.0),
        }
        assert as_bytes({key: found[f"{EXPERT}.{part}_proj.{key}"] for key in expected}) == as_bytes(expected)
    assert found[f"{EXPERT}.down_proj.weight_scale_2"] == 1
    kept = [name for name in source if ".experts." not in name or "layers.3." in name]
    assert_same(*(as_bytes({name: side[name] for name in kept}) for side in (found, source)))
    assert written["quantization_config"]["quant_algo"] == "NVFP4"
    index = json.loads((tmp_path / "model.out" / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == found.keys() and len(set(index.values())) > 3


@pytest.mark.parametrize(
    ("recipe", "label"), [("nvfp4-w4a16", "W4A16_NVFP4"), ("mxfp8", "MXFP8"), ("bf16", None)]
)
def test_other_recipes_pass_the_audit(tmp_path, recipe, label):
    config = config_of("qwen2_moe")
    source = random_tensors(config)
    found, written = exported(tmp_path / "model", config, source, recipe)
    assert written.get("quantization_config", {}).get("quant_algo") == label
    if recipe == "mxfp8":
        packed, name = quantize(source[f"{EXPERT}.down_proj.weight"], MXFP8()), f"{EXPERT}.down_proj.weight"
        assert found[name].dtype == torch.float8_e4m3fn and found[name].view(torch.uint8).equal(packed.codes)
        assert found[f"{name}_scale"].equal(packed.scales)
    out = str(tmp_path / "model.out")
    with pytest.raises(SystemExit, match="0"):
        main(["audit", "--model", out, "--checkpoint", out, "--recipe", recipe])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_stacked_experts_give_what_separate_ones_do(tmp_path, family):
    config = config_of("qwen3_moe") | {"model_type": family}
    apart = random_tensors(config)
    stacked = {name: tensor for name, tensor in apart.items() if ".experts." not in name}
    for layer in range(4):
        for kind, suffix in [("weight", ""), ("bias", "_bias")][: 1 + (family == "gpt_oss")]:
            prefix = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([apart[f"{prefix}.{expert}.{part}_proj.{kind}"] for expert in range(4)])
                for part in ("gate", "up", "down")
            )
            first = torch.cat([gate, up], 1)
            if family == "gpt_oss":
                first, down = torch.stack([gate, up], 2).flatten(1, 2).movedim(1, -1), down.movedim(1, -1)
            stacked |= {f"{prefix}.gate_up_proj{suffix}": first, f"{prefix}.down_proj{suffix}": down}
    results = [
        exported(tmp_path / name, config, source)[0] for name, source in (("a", apart), ("b", stacked))
    ]
    assert_same(*map(as_bytes, results))


def test_block_fp8_is_decoded_and_an_mtp_layer_goes_along(tmp_path):
    config = config_of("qwen3_moe") | {"model_type": "glm4_moe", "n_routed_experts": 4, "n_shared_experts": 1}
    config |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
    plain = random_tensors(config) | {"model.layers.4.eh_proj.weight": torch.randn(64, 128).bfloat16()}
    fp8 = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        rows, columns = plain[name].shape
        fp8[name], scales = plain[name].to(torch.float8_e4m3fn), torch.rand(-(-rows // 48), -(-columns // 40))
        fp8[f"{name}_scale_inv"] = scales
        plain[name] = (fp8[name].float() * torch.kron(scales, torch.ones(48, 40))[:rows, :columns]).bfloat16()
    declared = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 40]}}
    found, written = exported(tmp_path / "fp8", config | declared, fp8)
    expected, expected_config = exported(tmp_path / "plain", config, plain)
    assert_same(as_bytes(found), as_bytes(expected))
    assert written == expected_config and "model.layers.4.eh_proj.weight" in found


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe"])
def test_transformers_loads_a_bf16_export(tmp_path, family):
    export_checkpoint(save_hugging_face_model(tmp_path / "model", family), tmp_path / "plain", "bf16")
    loaded = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("model", "plain"))
    torch.testing.assert_close(*(model.state_dict() for model in loaded), rtol=0, atol=0)
    plain = str(tmp_path / "plain")
    with pytest.raises(SystemExit, match="0"):
        main(["audit", "--model", plain, "--checkpoint", plain, "--recipe", "bf16"])


def test_a_run_is_exported_with_its_recipe_and_tokenizer(tmp_path):
    model = save_hugging_face_model(tmp_path / "model", "granitemoe", vocab_size=256)
    (model / "merges.txt").write_text("a b")
    train(tmp_path / "run", f"model={model}", "steps=1", "recipe=nvfp4-w4a16", "optimizer.lr=0")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "run"), str(tmp_path / "trained")])
    export_checkpoint(model, tmp_path / "start", tmp_path / "trained" / "recipe.yaml")
    assert_same(*(as_bytes(tensors_in(tmp_path / name)) for name in ("trained", "start")))
    assert (tmp_path / "trained" / "merges.txt").read_text() == "a b"
    with pytest.warns(ExportWarning, match="was trained under 'nvfp4-w4a16'"):
        export_checkpoint(tmp_path / "run", tmp_path / "other", "mxfp8")
    with warnings.catch_warnings(action="error", category=ExportWarning):
        export_checkpoint(tmp_path / "run", tmp_path / "plain", "bf16")
    export_checkpoint(model, tmp_path / "plain-start", "bf16")
    assert_same(*(as_bytes(tensors_in(tmp_path / name)) for name in ("plain", "plain-start")))
    model.rename(tmp_path / "moved")
    with pytest.warns(ExportWarning, match="tokenizer is left out"):
        export_checkpoint(tmp_path / "run", tmp_path / "bare")


@pytest.mark.parametrize(
    ("family", "changes", "first"),
    [
        ("mixtral", {"num_local_experts": 4}, "model.layers.1.block_sparse_moe.experts.3.w1"),
        ("nemotron_h", NEMOTRON, "backbone.layers.1.mixer.experts.3.up_proj"),
    ],
)
def test_both_ways_in_which_transformers_saves_give_one_export(tmp_path, family, changes, first):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **changes)).bfloat16()
    for name in ("original", "newer"):
        model.save_pretrained(tmp_path / name, save_original_format=name == "original")
        export_checkpoint(tmp_path / name, tmp_path / f"{name}.out", "nvfp4-rl")
    original, newer = (tensors_in(tmp_path / f"{name}.out") for name in ("original", "newer"))
    assert_same(as_bytes(original), as_bytes(newer))
    assert original[f"{first}.weight"].dtype == torch.uint8
