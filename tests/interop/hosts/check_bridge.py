"""Real Megatron-Bridge, on the `te` back end, with the pretended device of te/without_gpu.py."""

import re
import runpy
from unittest.mock import patch

import pytest
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.training.model_load_save import build_and_load_model, load_model_config

from megatron_nvfp4.hosts import pre_wrap_hook
from tests.interop.bridge.check_names import CASES, with_mtp_layers, without_kernels  # noqa: F401
from tests.interop.environments import ROOT
from tests.interop.te.without_gpu import PRODUCTS, blackwell
from tests.support.models import config_of, save_model_of
from tests.sync.cases import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore")

WITHOUT_GPU_KERNELS = {
    "use_cpu_initialization": True,
    "apply_rope_fusion": False,
    "moe_permute_fusion": False,
    "moe_token_dispatcher_type": "alltoall",
    "gdn_kernel_backend": "torch",
}


def without_gpu_kernels(config):
    for name, value in WITHOUT_GPU_KERNELS.items():
        setattr(config, name, value)
    return config


@pytest.fixture(autouse=True)
def device(monkeypatch):
    provider = AutoBridge.to_megatron_provider
    monkeypatch.setattr(
        AutoBridge, "to_megatron_provider", lambda bridge: without_gpu_kernels(provider(bridge))
    )
    with blackwell():
        yield


def test_the_example_trains_and_saves(tmp_path, capsys, caplog):
    weights = save_model_of(tmp_path / "model", config_of("qwen3_moe", vocab_size=128))
    PRODUCTS.clear()
    with patch("sys.argv", ["", str(weights), str(tmp_path / "saved"), "--steps", "3"]):
        runpy.run_path(str(ROOT / "examples" / "with_bridge.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[0] > losses[1] > losses[2]
    assert "on the te back end" in caplog.text
    assert sum(product.recipe is not None for product in PRODUCTS) == 3 * 3 * 4 * 2
    assert list((tmp_path / "saved").glob("iter_*/*.distcp"))


def test_bridge_converts_a_model_that_has_the_portable_back_end(tmp_path, monkeypatch):
    """As verl and NeMo-RL do before Blackwell. They load the weights after the recipe is applied."""
    monkeypatch.setenv("MEGATRON_NVFP4_BACKEND", "reference")
    weights = save_model_of(tmp_path / "model", config_of("qwen3_moe", vocab_size=128))
    bridge = AutoBridge.from_hf_pretrained(weights)
    provider = add_hook(bridge.to_megatron_provider())
    provider.finalize()
    chunks, stored = provider.provide_distributed_model(wrap_with_ddp=False), tensors_in(weights)
    bridge.load_hf_weights(chunks)
    exported = {name: tensor for name, tensor, *_ in bridge.export_hf_weights(chunks)}
    assert exported.keys() == stored.keys() and all(exported[name].equal(stored[name]) for name in stored)


def add_hook(config):
    """To a provider, or to the `ModelConfig` that Bridge has in its place for Qwen3.5."""
    config.gradient_accumulation_fusion = False
    (getattr(config, "register_pre_wrap_hook", None) or config.pre_wrap_hooks.append)(
        pre_wrap_hook("nvfp4-rl")
    )
    return config


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "qwen3_5_moe_text", "nemotron_h"])
def test_a_model_built_with_the_hook_is_saved_loaded_and_built_again(tmp_path, caplog, family):
    weights = with_mtp_layers(save_model_of(tmp_path / "model", CASES[family] | {"vocab_size": 128}))
    bridge = AutoBridge.from_hf_pretrained(weights)
    if family == "qwen3_5_moe_text":
        config = add_hook(without_gpu_kernels(bridge.get_model_config()))
        [built] = bridge.get_model(config, wrap_with_ddp=False)
    else:
        provider = add_hook(bridge.to_megatron_provider())
        assert provider.first_last_layers_bf16 == (family == "nemotron_h")
        provider.finalize()
        [built] = provider.provide_distributed_model(wrap_with_ddp=False)
    bridge.save_megatron_model([built], tmp_path / "saved")

    [saved] = (tmp_path / "saved").glob("iter_*")
    text = (saved / "run_config.yaml").read_text()
    assert set(re.findall(r" fp[48]: (\S+)", text)) == {"null"} and "megatron_nvfp4" not in text
    [loaded] = build_and_load_model(str(saved), add_hook(load_model_config(str(saved))[0]), use_cpu_init=True)
    assert all(map(torch.equal, built.parameters(), loaded.parameters()))
    assert caplog.text.count("on the te back end") == 2
