"""Each family in a real SGLang server with the plugin, and as the real Megatron-Bridge builds it."""

import json

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from megatron_nvfp4.models import describe_model, read_model_config
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from tests.checkpoints.test_multimodal import multimodal_model
from tests.interop.environments import in_front
from tests.interop.sglang_server import KEY, SGLangServer
from tests.interop.test_te import check
from tests.models.support_table import IN_BRIDGE, IN_SGLANG
from tests.support.models import save_hugging_face_model
from tests.support.runs import train
from tests.targets.cases import emitted

pytestmark = [pytest.mark.interop, pytest.mark.filterwarnings("ignore")]

IN_CI = ("deepseek_v3", "glm4_moe")
ON_TWO_RANKS = (*IN_CI, "glm_moe_dsa", "mixtral", "qwen3_next", "qwen3_5_moe_text")
# Small logits, so that two implementations agree far better than two versions of the weights.
SIZES = {"vocab_size": 256, "initializer_range": 0.03, "num_nextn_predict_layers": 0}
SIZES["moe_intermediate_size"] = 64  # on two CPU ranks, SGLang pads narrower experts
SPARSE = {"index_topk": 64}  # longer than any sequence here
CHANGES = {"deepseek_v32": SPARSE, "glm_moe_dsa": SPARSE, "qwen2_moe": {"mlp_only_layers": []}}
LARGEST_GAP = 0.01


def save_model(folder, family):
    if family == "kimi_k2":
        config = read_model_config(save_hugging_face_model(folder, "deepseek_v3", **SIZES))
        (folder / "config.json").write_text(json.dumps(config | {"model_type": family}))
    elif family == "qwen3_5_moe":
        save_with_tower_and_processor(folder)
    else:
        save_hugging_face_model(folder, family, **SIZES | CHANGES.get(family, {}))


def save_with_tower_and_processor(folder):
    rotation = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    rotation |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}  # as the published configs have it
    multimodal_model("qwen3_5_moe", **SIZES, rope_parameters=rotation).save_pretrained(folder)
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(["a b"], vocab_size=257, special_tokens=["<end>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<end>").save_pretrained(folder)
    for file, kind in (("preprocessor", "Qwen2VLImage"), ("video_preprocessor", "Qwen3VLVideo")):
        key = "video_processor_type" if "video" in file else "image_processor_type"
        settings = {key: f"{kind}Processor", "processor_class": "Qwen3VLProcessor"}
        (folder / f"{file}_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        *(pytest.param(name, 1, marks=[] if name in IN_CI else pytest.mark.slow) for name in IN_SGLANG),
        *(pytest.param(name, 2, marks=pytest.mark.slow) for name in ON_TWO_RANKS),
    ],
)
def test_train_samples_from_a_server_and_updates_it(tmp_path, monkeypatch, family, ranks):
    save_model(model := tmp_path / "model", family)
    export_checkpoint(model, tmp_path / "export", "nvfp4-rl")
    settings = emitted("sglang", shapes=describe_model(model), plugin=True, bitwise=False, engine_gpus=ranks)
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    tokens = list(range(1, 40))
    with SGLangServer(tmp_path / "export", tmp_path, *settings.args, **settings.env) as server:
        before, _ = server.wait().logprobs(tokens)
        engine = ["engine.kind=sglang", f"engine.urls=[{server.url}]", "checkpoints.save=false"]
        lines = train(tmp_path / "run", f"model={model}", "steps=3", "optimizer.lr=1e-2", *engine)
        after, _ = server.logprobs(tokens)
    gap = max(line["logprob_gap"] for line in lines)
    moved = (torch.tensor(after) - torch.tensor(before)).abs().mean()
    print(f"{family}: the updates moved logprobs by {moved:.3f}, and the largest gap was {gap:.4f}")
    assert [line["sync_check"] for line in lines] == ["digest"] * 3
    assert gap < LARGEST_GAP < moved / 10


@pytest.mark.slow
def test_a_server_that_ignores_head_dim_says_so(tmp_path):
    model = save_hugging_face_model(tmp_path / "model", "mixtral", head_dim=64, **SIZES)
    settings = emitted("sglang", "bf16", describe_model(model), plugin=True)
    with (
        SGLangServer(model, tmp_path, *settings.args) as server,
        pytest.raises(RuntimeError, match=r"built another model .*qkv_proj.* head_dim"),
    ):
        server.wait()


def test_our_names_are_bridges():
    code, output = check("tests/interop/bridge/check_names.py", "-rp", PYTHONPATH=in_front("bridge"))
    assert code == 0 and f"{len(IN_BRIDGE)} passed" in output, output
    assert all(f"[{family}]" in output for family in IN_BRIDGE), output
