"""An export has all of a model or says what it lacks, and `train` takes only weights that fit."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import save_file

from megatron_nvfp4 import InputError
from megatron_nvfp4.checkpoints import companions
from megatron_nvfp4.sync import export_checkpoint
from tests.models.configs import small_config
from tests.support.models import config_of
from tests.support.runs import prepare
from tests.sync.cases import as_bytes, assert_same, random_tensors, save, tensors_in

CONFIG = config_of("qwen3_moe")
KEPT = [
    "LICENSE-MODEL",
    "NOTICE",
    "tool_parser.py",
    "helper.py",
    "tiktoken.model",
    "encoding/chat.py",
    "templates/tools.jinja",
]
DROPPED = [
    ".env",
    ".git/notes.txt",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "quantize_config.json",
    "logs/events.1",
    "step-5/optimizer.pt",
    "step-5/vocab.json",
    "step-5/deeper/vocab.json",
]


def export(source, out, recipe="bf16"):
    """Gives the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        export_checkpoint(source, out, recipe)
    return "\n".join(str(warning.message) for warning in caught)


def with_side_files(folder):
    save(folder, CONFIG, random_tensors(CONFIG))
    for name in KEPT + DROPPED:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def test_files_beside_the_weights_go_along(tmp_path, monkeypatch):
    source = with_side_files(tmp_path / "model")
    assert not export(source, tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in KEPT] == KEPT
    assert not [name for name in DROPPED if (tmp_path / "out" / name).exists()]
    monkeypatch.setattr(companions, "MOST_BYTES", 60)
    assert "encoding/chat.py and 1 more are left out" in export(source, tmp_path / "small")


def test_a_hub_id_gives_the_same_files(tmp_path, monkeypatch):
    """The hub's client is replaced by a copy that applies its filter."""
    from huggingface_hub.utils import filter_repo_objects

    source, cache = with_side_files(tmp_path / "model"), tmp_path / "cache"
    names = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]

    def download(_, **patterns):
        for name in filter_repo_objects(names, **patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, cache / name)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: str(source / name))
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, name: str(cache / name))
    assert not export("someone/model", tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in KEPT] == KEPT
    assert not (cache / "pytorch_model.bin").exists()


def test_one_file_wins_over_a_stale_index(tmp_path):
    source, newer = save(tmp_path / "model", CONFIG, random_tensors(CONFIG)), random_tensors(CONFIG)
    save_file(newer, source / "model.safetensors")
    export(source, tmp_path / "out")
    assert_same(as_bytes(tensors_in(tmp_path / "out")), as_bytes(newer))


def test_tensors_outside_the_index_are_kept_or_named(tmp_path):
    config = CONFIG | {"model_type": "glm4_moe", "n_routed_experts": 4, "first_k_dense_replace": 1}
    source = save(tmp_path / "model", config | {"num_nextn_predict_layers": 1}, random_tensors(config))
    assert "declares the MTP layer model.layers.4" in export(source, tmp_path / "without")
    save_file({"model.layers.4.eh_proj.weight": torch.ones(64, 128)}, source / "mtp.safetensors")
    save_file({"value_head.weight": torch.ones(1, 64)}, source / "critic.safetensors")
    said = export(source, tmp_path / "out")
    assert "critic.safetensors holds value_head.weight" in said and "MTP" not in said
    assert "model.layers.4.eh_proj.weight" in tensors_in(tmp_path / "out")


def test_a_text_model_under_a_multimodal_ones_names(tmp_path):

    config = small_config("qwen3_5_moe_text", num_hidden_layers=4)
    plain = random_tensors(config)
    nested = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in plain.items()}
    export(save(tmp_path / "model", config, nested), tmp_path / "out")
    found = tensors_in(tmp_path / "out")
    assert found.keys() == plain.keys() and all(
        found[name].float().equal(plain[name].float()) for name in plain
    )


@pytest.mark.parametrize(
    ("family", "changes", "key", "value"),
    [
        ("deepseek_v3", {}, "topk_method", "noaux_tc"),
        ("qwen3_next", {}, "full_attention_interval", 2),
        (
            "qwen3_next",
            {"layer_types": ["full_attention"] + ["linear_attention"] * 3},
            "full_attention_interval",
            None,
        ),
    ],
)
def test_keys_that_only_engines_read_are_added(tmp_path, family, changes, key, value):
    config = config_of(family, **changes)
    export(save(tmp_path / "model", config, random_tensors(config)), tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text()).get(key) == value


def test_a_head_that_the_config_ties_is_dropped_only_if_it_is_a_copy(tmp_path):
    config, tensors = CONFIG | {"tie_word_embeddings": True}, random_tensors(CONFIG)
    with pytest.raises(InputError, match="differs from its embedding"):
        export(save(tmp_path / "model", config, tensors), tmp_path / "out")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    export(save(tmp_path / "tied", config, tensors), tmp_path / "out")
    assert "lm_head.weight" not in tensors_in(tmp_path / "out")


def test_train_refuses_weights_that_are_not_its_configs(tmp_path):
    tensors = random_tensors(CONFIG)
    source = save(tmp_path / "model", CONFIG, tensors)
    assert prepare(tmp_path / "run", f"model={source}", "model_overrides.num_hidden_layers=2").hf_weights
    (source / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match=r"holds model\.layers\.[23]\S+, which config.json does not"):
        prepare(tmp_path / "run", f"model={source}")
    biased = tensors | {"model.layers.0.self_attn.q_proj.bias": torch.ones(128)}
    with pytest.raises(InputError, match=r"q_proj\.bias, which config.json does not"):
        prepare(tmp_path / "run", f"model={save(tmp_path / 'biased', CONFIG, biased)}")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    with pytest.raises(InputError, match="is I8, so it is already quantized"):
        prepare(tmp_path / "run", f"model={save(tmp_path / 'int8', CONFIG, tensors)}")
    assert not (tmp_path / "run").exists()
