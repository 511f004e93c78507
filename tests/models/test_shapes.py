import json

import pytest

from megatron_nvfp4 import InputError
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.models.family import known_families
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.planning import footprint, sharding_cautions, sharding_problems
from tests.models.configs import FAMILIES, small_config
from tests.recipe.files import with_rules

# Counted by transformers on the meta device; then the quantized layers x experts x matrices x their size.
REAL_MODELS = {
    "Qwen3-30B-A3B": (30_532_122_624, 40 * 128 * 3 * 2048 * 768),
    "DeepSeek-V3": (671_026_404_352, 48 * 256 * 3 * 7168 * 2048),
    "GLM-4.5": (352_797_814_784, 75 * 160 * 3 * 5120 * 1536),
    "GLM-5": (743_911_199_232, 63 * 256 * 3 * 6144 * 2048),
    "Mixtral-8x7B-v0.1": (46_702_792_704, 27 * 8 * 3 * 4096 * 14336),
    "Qwen1.5-MoE-A2.7B": (14_315_784_192, 20 * 60 * 3 * 2048 * 1408),
    "Qwen3-Next-80B-A3B": (79_674_391_296, 40 * 512 * 3 * 2048 * 512),
    "Qwen3.5-35B-A3B": (34_660_610_688, 34 * 256 * 3 * 2048 * 512),
    "gpt-oss-20b": (20_914_757_184, 20 * 32 * 3 * 2880 * 2880),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (31_577_937_344, 19 * 128 * 2 * 2688 * 1856),
}


@pytest.mark.parametrize("model", REAL_MODELS)
def test_real_models(model, outside_data):
    shapes = describe_model(outside_data / "model-configs" / f"{model}.json")
    size = footprint(plan_model("nvfp4-rl", shapes), shapes)
    assert (size.parameters, size.quantized_parameters) == REAL_MODELS[model]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_parameters_that_transformers_builds(family):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**small_config(family))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = describe_model(small_config(family))
    assert shapes.parameters == sum(parameter.numel() for parameter in model.parameters())
    # transformers writes other keys than a model's makers did.
    assert describe_model(json.loads(config.to_json_string())).parameters == shapes.parameters

    # In memory, it stacks experts and renames routers and one root.
    built = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    ours = {tensor.name: tensor.shape for tensor in shapes.tensors if not tensor.mtp}
    for linear in shapes.linears:
        if linear.megatron_path and not (linear.routed or linear.mtp):
            ours[f"{linear.name}.weight"] = (linear.rows, linear.columns)
    for name, shape in ours.items():
        assert [built[known] for known in shapes.family.spellings_of(name) if known in built] == [shape], name


def test_the_remaining_families_wrap_tested_ones():
    assert set(known_families()) - set(FAMILIES) == {"kimi_k2", "kimi_k25", "qwen3_5_moe", "qwen3_vl_moe"}
    kimi = describe_model(small_config("deepseek_v3", model_type="kimi_k2"))
    assert kimi.parameters == describe_model(small_config("deepseek_v3")).parameters
    text = small_config("qwen3_5_moe_text")
    wrapped = describe_model({"model_type": "qwen3_5_moe", "text_config": text})
    assert wrapped.parameters == describe_model(text).parameters
    assert wrapped.layer_names[3] == "model.language_model.layers.3"


@pytest.mark.parametrize(("recipe", "matrix_bytes"), [("nvfp4-rl", 1024 + 128 + 8), ("mxfp8", 2048 + 64)])
def test_packed_bytes(recipe, matrix_bytes):
    shapes = describe_model(small_config("qwen3_moe"))
    size = footprint(plan_model(recipe, shapes), shapes)
    assert size.bf16_bytes - size.packed_bytes == 10 * 4 * 3 * (2 * 64 * 32 - matrix_bytes)


def test_widths_that_cut_a_block_are_refused_only_where_quantized():
    config = small_config("qwen3_moe", moe_intermediate_size=48)
    plan_model("nvfp4-rl", config)
    with pytest.raises(InputError, match=r"down_proj .*width 48 is not a multiple of 32"):
        plan_model("mxfp8", config)
    plan_model("bf16", small_config("qwen3_moe", hidden_size=72))


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [
        ({"tensor": 8, "expert": 4, "expert_tensor": 2, "pipeline": 3}, None),
        ({"expert_tensor": 4}, "routed_experts.fc2: its input width 32 over 4 ranks gives 8"),
        ({"expert": 3}, "4 experts do not divide"),
        ({"pipeline": 13}, "12 layers cannot fill"),
    ],
)
def test_parallel_layouts(sizes, problem):
    shapes = describe_model(small_config("qwen3_moe"))
    plan, parallelism = plan_model("nvfp4-rl", shapes), Parallelism(**sizes)
    assert [found.startswith(problem) for found in sharding_problems(plan, shapes, parallelism)] == [
        True
    ] * bool(problem)
    assert bool(sharding_cautions(plan, parallelism)) == ("expert_tensor" in sizes)


def test_square_blocks_also_need_whole_rows(tmp_path):
    shapes = describe_model(small_config("qwen3_moe"))
    plan = plan_model(with_rules(tmp_path, precision="{weight_block: 16x16}"), shapes)
    assert "fc1: its output width 32" in sharding_problems(plan, shapes, Parallelism(expert_tensor=4))[0]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "qwen9_moe"}, "family 'qwen9_moe' is unknown.*MEGATRON_NVFP4_FAMILIES"),
        ({"model_type": "_decoder"}, "unknown"),
        ({"model_type": None}, "no 'model_type'"),
        ({"moe_intermediate_size": None}, "'moe_intermediate_size' is missing"),
        ({"hidden_size": -64}, "'hidden_size' is -64"),
        ({"num_hidden_layers": 1.5}, "whole number"),
        ({"num_hidden_layers": 10**9}, "the limit is 1,024"),
        ({"decoder_sparse_step": 0}, "cannot work out"),
    ],
)
def test_bad_configs(changes, expected):
    with pytest.raises(InputError, match=expected):
        describe_model(small_config("qwen3_moe", **changes))


@pytest.mark.parametrize("name", ["ours.yaml", "ours.YML"])
def test_a_user_can_add_a_family(tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("extends: qwen3_moe\nsizes:\n  is_moe: layer % moe_every == 0")
    monkeypatch.setenv("MEGATRON_NVFP4_FAMILIES", str(tmp_path))
    layout = describe_model(small_config("qwen3_moe", model_type="ours", moe_every=5)).layout
    assert [n for n, modules in enumerate(layout.layers) if "routed_experts.fc1" in modules] == [0, 5, 10]
    (tmp_path / name).write_text("extends: qwen3_moe\nsizes:\n  is_moe: every other")
    with pytest.raises(InputError, match=rf"{name}:3: sizes.is_moe: .*not a formula"):
        describe_model(small_config("qwen3_moe", model_type="ours"))


def test_a_model_is_a_file_a_folder_or_a_hub_id(tmp_path, monkeypatch):
    config = small_config("mixtral")
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert read_model_config(tmp_path) == read_model_config(tmp_path / "config.json") == config

    def download(repository, name):
        if repository != "team/model":
            raise OSError("403 Forbidden")
        return str(tmp_path / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert read_model_config("team/model") == config
    with pytest.raises(InputError, match="403 Forbidden"):
        read_model_config("team/private")
    with pytest.raises(InputError, match="no file or folder"):
        read_model_config("missing/config.json")
