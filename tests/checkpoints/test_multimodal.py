"""Models with a vision tower, which stays as it is."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from megatron_nvfp4 import InputError
from megatron_nvfp4.checkpoints.export import ExportWarning
from megatron_nvfp4.cli import main
from megatron_nvfp4.sync import export_checkpoint
from tests.support.models import config_of
from tests.support.runs import train
from tests.sync.cases import as_bytes, assert_same, random_tensors, save, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
KIMI_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
# Qwen3-VL's gate and up together are square here, so their shape alone does not say which way they lie.
CONFIGS = {
    "qwen3_vl_moe": (
        config_of("qwen3_moe", moe_intermediate_size=32) | {"model_type": "qwen3_vl_moe_text"},
        QWEN_TOWER,
    ),
    "qwen3_5_moe": (config_of("qwen3_5_moe_text", vocab_size=256), QWEN_TOWER),
    "kimi_k25": (config_of("deepseek_v3", vocab_size=256, num_nextn_predict_layers=0), KIMI_TOWER),
}


def whole_config(family, **changes):
    text, tower = json.loads(json.dumps(CONFIGS[family]))
    text["tie_word_embeddings"] = True  # a default of transformers, which the whole model's setting overrules
    return {
        "model_type": family,
        "text_config": text | changes,
        "vision_config": tower,
        "tie_word_embeddings": False,
    }


def multimodal_model(family, **changes):
    config = AutoConfig.for_model(**whole_config(family, **changes), projection_hidden_size=16)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).bfloat16()


def towers(folder):
    found = tensors_in(folder)
    return as_bytes({name: found[name] for name in found if "vis" in name or "projector" in name})


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("family", CONFIGS)
def test_the_experts_are_the_models_and_the_tower_is_kept(tmp_path, family, original):
    model = multimodal_model(family)
    model.save_pretrained(tmp_path / "model", save_original_format=original)
    export_checkpoint(tmp_path / "model", tmp_path / "plain", "bf16")
    found = tensors_in(tmp_path / "plain")
    gate, up, down = (
        next(found[name] for name in found if f"layers.1.mlp.experts.3.{part}_proj" in name)
        for part in ("gate", "up", "down")
    )
    experts = model.model.language_model.layers[1].mlp.experts
    assert torch.cat([gate, up]).equal(experts.gate_up_proj[3]) and down.equal(experts.down_proj[3])

    assert any(name.endswith("lm_head.weight") for name in found)

    export_checkpoint(tmp_path / "model", out := tmp_path / "packed", "nvfp4-rl")
    assert towers(out) == towers(tmp_path / "model") != {}
    with pytest.raises(SystemExit, match="0"):
        main(["audit", "--model", str(out), "--checkpoint", str(out), "--recipe", "nvfp4-rl"])


def test_qwen3_vl_as_published_has_inputs_before_outputs(tmp_path):
    multimodal_model("qwen3_vl_moe").save_pretrained(tmp_path / "model", save_original_format=False)
    tensors = tensors_in(tmp_path / "model")
    turned = {name: tensor.mT if ".experts." in name else tensor for name, tensor in tensors.items()}
    save(tmp_path / "published", whole_config("qwen3_vl_moe"), turned)
    for name in ("model", "published"):
        export_checkpoint(tmp_path / name, tmp_path / f"{name}.out", "nvfp4-rl")
    assert_same(*(as_bytes(tensors_in(tmp_path / f"{name}.out")) for name in ("model", "published")))


def test_kimis_int4_experts_are_decoded(tmp_path):
    config = whole_config("kimi_k25")
    plain = random_tensors(config)
    int4 = {name: tensor for name, tensor in plain.items() if ".experts." not in name}
    for name in plain.keys() - int4.keys():
        values = torch.randint(-8, 8, plain[name].shape)
        scales = torch.rand(len(values), values.shape[1] // 32).bfloat16()
        plain[name] = values.bfloat16() * scales.repeat_interleave(32, 1)
        nibbles = (values + 8).byte()
        int4[f"{name}_packed"] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)
        int4 |= {f"{name}_scale": scales, f"{name}_shape": torch.tensor(values.shape)}
    export_checkpoint(save(tmp_path / "plain", config, plain), tmp_path / "expected", "nvfp4-rl")
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": 32}
    declared = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config["text_config"]["quantization_config"] = declared | {"config_groups": {"all": {"weights": weights}}}
    export_checkpoint(save(tmp_path / "int4", config, int4), tmp_path / "found", "nvfp4-rl")
    assert_same(*(as_bytes(tensors_in(tmp_path / name)) for name in ("found", "expected")))
    weights["symmetric"] = False
    with pytest.raises(InputError, match="already quantized"):
        export_checkpoint(save(tmp_path / "other", config, int4), tmp_path / "refused", "nvfp4-rl")


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5_moe", "kimi_k25"])
def test_a_run_gets_back_the_tower_that_it_did_not_train(tmp_path, family):
    multimodal_model(family).save_pretrained(model := tmp_path / "model")
    train(tmp_path / "run", f"model={model}", "steps=1", "optimizer.lr=0")
    export_checkpoint(tmp_path / "run", tmp_path / "trained")
    export_checkpoint(model, tmp_path / "start", "nvfp4-rl")
    assert_same(*(as_bytes(tensors_in(tmp_path / name)) for name in ("trained", "start")))
    model.rename(tmp_path / "moved")
    with pytest.warns(ExportWarning, match="vision tower, which the export lacks"):
        export_checkpoint(tmp_path / "run", tmp_path / "bare")
