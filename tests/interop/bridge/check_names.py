"""Megatron-Bridge builds and fills each model. Its own export is an independent check of our names."""

import json
import re
from unittest.mock import patch

import pytest
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.model_bridge import ModelConfigNotSupportedError
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.extensions import transformer_engine_spec_provider as te_spec
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from safetensors.torch import save_file

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.sync import WeightSync, export_checkpoint
from tests.interop.te.without_gpu import blackwell
from tests.models.configs import small_config
from tests.support.models import config_of, save_model_of
from tests.sync.cases import Recorder, as_bytes, assert_same, save, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore")

GATED_DELTA = {"layer_types": (["linear_attention"] * 3 + ["full_attention"]), "linear_value_head_dim": 64}
DEEPSEEK = {"num_nextn_predict_layers": 1, "n_shared_experts": 1}
SPARSE = {"num_nextn_predict_layers": 0, "index_topk_freq": 1, "indexer_rope_interleave": True}
SMALL = {"num_hidden_layers": 4, "moe_intermediate_size": 160}
CASES = {
    "deepseek_v3": config_of("deepseek_v3", **DEEPSEEK),
    "glm4_moe": config_of("glm4_moe", **DEEPSEEK),
    "glm_moe_dsa": config_of("glm_moe_dsa", **DEEPSEEK | SPARSE),
    "qwen3_next": config_of("qwen3_next", **GATED_DELTA),
    "qwen3_5_moe_text": config_of("qwen3_5_moe_text", **GATED_DELTA, mtp_num_hidden_layers=1),
    "minimax_m2": small_config("minimax_m2", **SMALL),
    "gpt_oss": small_config("gpt_oss", **SMALL),
    "nemotron_h": small_config("nemotron_h", mamba_head_dim=32, num_nextn_predict_layers=0),
}


def with_mtp_layers(folder):
    """transformers saves none."""
    shapes, tensors = describe_model(folder), tensors_in(folder)
    sizes = {tensor.name: tensor.shape for tensor in shapes.tensors if tensor.mtp}
    for linear in (linear for linear in shapes.linears if linear.mtp):
        for expert in range(linear.copies):
            sizes[f"{linear.name_of(expert)}.weight"] = linear.rows, linear.columns
            sizes |= {f"{linear.name}.bias": (linear.rows,)} if linear.bias else {}
    for layer in shapes.mtp_layer_names:
        for template, path in shapes.family.mtp_tensors.items():
            name = template.format(mtp=layer)
            if "norm" in path or "eh_proj" in path:
                sizes[name] = (64,) if "norm" in path else (64, 128)
            else:
                tensors[name] = tensors["lm_head.weight" if "head" in name else "model.embed_tokens.weight"]
    tensors |= {name: torch.randn(shape).bfloat16() for name, shape in sizes.items()}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class GatedNorm(torch.nn.Module):
    """In place of mamba_ssm's, whose package needs CUDA to install."""

    def __init__(self, width, dtype, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(width, dtype=dtype))


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    """No model runs here."""
    for backend in ("FLASH", "FUSED", "UNFUSED"):  # each model sets these for the whole process
        monkeypatch.delenv(f"NVTE_{backend}_ATTN", raising=False)
    monkeypatch.setattr("megatron.core.ssm.gated_delta_net.common.HAVE_FLA", True)
    monkeypatch.setattr("megatron.core.ssm.mamba_mixer.HAVE_MAMBA_SSM", True)
    monkeypatch.setattr("megatron.core.ssm.mamba_mixer.ExtendedRMSNorm", GatedNorm)


def build(bridge):
    try:
        config = bridge.get_model_config()
    except ModelConfigNotSupportedError:
        config = bridge.to_megatron_provider()
    changes = {"use_cpu_initialization": True, "gdn_kernel_backend": "torch", "dsa_kernel_backend": "none"}
    changes |= {"moe_token_dispatcher_type": "alltoall", "gradient_accumulation_fusion": False}
    for name, value in (changes | {"first_last_layers_bf16": False, "apply_rope_fusion": False}).items():
        setattr(config, name, value)
    if not hasattr(config, "provide_distributed_model"):
        return bridge.get_model(config, wrap_with_ddp=False)
    config.finalize()
    return config.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)


@pytest.mark.parametrize("case", CASES)
def test_the_sync_and_the_export_of_a_checkpoint_equal_bridges_export(tmp_path, monkeypatch, case):
    weights = with_mtp_layers(save_model_of(tmp_path / "model", CASES[case] | {"vocab_size": 128}))
    with blackwell():
        bridge = AutoBridge.from_hf_pretrained(weights)
        with patch(f"{te_spec.__name__}.TEDotProductAttention", TEDotProductAttention):  # it holds the sinks
            chunks = build(bridge)
        with WeightSync(chunks, apply_recipe(chunks, "nvfp4-rl"), [engine := Recorder()], weights) as sync:
            for tensor in chunks[0].state_dict().values():  # as training would, after the sync was built
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.ndim == 1:
                    tensor.data += 0.1
            sync.update()
        theirs = {
            name: tensor.clone() for name, tensor in bridge.export_hf_weights(chunks, show_progress=False)
        }
        groups = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        state = {"model": chunks[0].sharded_state_dict(metadata=groups)}
        (tmp_path / "saved").mkdir()
        with monkeypatch.context() as patches:
            patches.setattr(torch.cuda, "is_available", lambda: False)
            dist_checkpointing.save(state, str(tmp_path / "saved"))

    (config := tmp_path / "config.json").write_bytes((weights / "config.json").read_bytes())
    export_checkpoint(tmp_path / "saved", tmp_path / "ours", "nvfp4-rl", config=config)
    # Bridge leaves out an MTP layer's copies of the embedding and the head.
    copies = {
        name: t for name, t in tensors_in(weights).items() if re.search(r"\d\.(embed|shared_head\.h)", name)
    }
    source = save(tmp_path / "theirs", json.loads(config.read_text()), copies | theirs)
    export_checkpoint(source, tmp_path / "expected", "nvfp4-rl")
    expected = as_bytes(tensors_in(tmp_path / "expected"))
    assert_same(as_bytes(tensors_in(tmp_path / "ours")), expected)
    in_mtp = (*describe_model(weights).mtp_layer_names, "mtp.")
    assert_same(engine.received, {name: expected[name] for name in expected if not name.startswith(in_mtp)})
