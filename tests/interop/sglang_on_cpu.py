"""SGLang's own server and interpreter, with its GPU expert computation and pinned memory replaced.

Config parser, parameters, weight loaders, scheduler and routes are the real ones.
"""

import argparse
import importlib
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization.modelopt_quant import ModelOptNvFp4FusedMoEMethod
from sglang.srt.layers.rotary_embedding import factory as rotary
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.models import qwen2_moe
from sglang.srt.models.deepseek_common import attention_backend_handler as latent
from sglang.srt.state_capturer.base import ALLOC_MEMORY_FUNCS

from megatron_nvfp4.numerics import NVFP4, reference
from megatron_nvfp4.targets import flashinfer
from tests.interop import sglang_gated_delta, sglang_memory_saver

E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def decode(codes, block_scales, outer_scales):
    """From the layout's definition alone. Each outer scale covers an equal run of rows."""
    values = torch.stack([E2M1[(codes & 15).long()], E2M1[(codes >> 4).long()]], -1).flatten(-2)
    outer = outer_scales.reshape(-1).repeat_interleave(len(codes) // outer_scales.numel())
    return values * block_scales.float().repeat_interleave(16, -1) * outer[:, None]


def as_flashinfer_sees(rows, per_token):
    if not per_token:
        return rows.float()
    search = {}
    if os.environ.get(flashinfer.FOUR_OVER_SIX) == "1":
        search = {
            "four_over_six": os.environ.get(flashinfer.ERROR_MODE, "MAE").lower(),
            "fast_error": os.environ.get(flashinfer.FAST_ERROR) == "1",
            "e4m3_max": 256 if os.environ.get(flashinfer.USE_256) == "1" else 448,
        }
    fmt, amax = NVFP4(scaling="per_token", **search), rows.float().abs().amax(1)
    return reference.dequantize(*reference.quantize_nvfp4(rows, amax, fmt), amax, fmt)


def construct(self, quant_config):
    self.quant_config, self._moe_runner_backend = quant_config, MoeRunnerBackend.TRITON
    self._implicit_cutlass = self.enable_flashinfer_trtllm_moe = False
    self.use_flashinfer_trtllm_weight_layout = False


def create_moe_runner(self, layer, moe_runner_config):
    self.moe_runner_config, self.runner = moe_runner_config, None


def apply(self, layer, dispatch_output):
    hidden, (probabilities, chosen, _) = dispatch_output.hidden_states, dispatch_output.topk_output
    per_token, out = self.quant_config.use_per_token_activation, torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, slots = (chosen == expert).nonzero(as_tuple=True)
        first = decode(
            layer.w13_weight[expert], layer.w13_weight_scale[expert], layer.w13_weight_scale_2[expert]
        )
        second = decode(
            layer.w2_weight[expert], layer.w2_weight_scale[expert], layer.w2_weight_scale_2[expert]
        )
        gate, up = (
            (as_flashinfer_sees(hidden[tokens], per_token) @ first.T).to(hidden.dtype).float().chunk(2, -1)
        )
        inner = as_flashinfer_sees((torch.nn.functional.silu(gate) * up).to(hidden.dtype), per_token)
        out.index_add_(0, tokens, inner @ second.T * probabilities[tokens, slots, None])
    return StandardCombineInput(hidden_states=out.to(hidden.dtype))


def add_gated_shared_expert(hidden, gate, shared, out):
    out.copy_(out.float() + torch.sigmoid(hidden.float() @ gate.float())[:, None] * shared.float())


def allocate_unpinned(shape, dtype, **_):
    return torch.empty(shape, dtype=dtype)


sglang_gated_delta.install()
sglang_memory_saver.install()
ALLOC_MEMORY_FUNCS["cpu"] = allocate_unpinned  # for the record of routes; pinning needs a GPU
torch.Tensor.pin_memory = lambda self: self
# PyTorch's back end reads keys from the cache, so latent attention must always take its absorbed form.
latent.AttentionBackendRegistry.register("torch_native", lambda *_: latent.AttnForwardMethod.MLA)
# Without an argument, a torch that was built for CUDA answers with that, even where there is no GPU.
torch.get_device_module = lambda device="cpu", stock=torch.get_device_module: stock(device or "cpu")
TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1  # data-parallel attention asks
rotary.get_rope_cpu = lambda *settings: rotary.get_rope(*settings[:-1])  # the CPU's takes nothing but YaRN
qwen2_moe.fused_gate_sigmoid_mul_add = add_gated_shared_expert
ModelOptNvFp4FusedMoEMethod.__init__ = construct
ModelOptNvFp4FusedMoEMethod.create_moe_runner = create_moe_runner
ModelOptNvFp4FusedMoEMethod.process_weights_after_loading = lambda self, layer: None
ModelOptNvFp4FusedMoEMethod.apply = apply
if free_bytes := os.environ.get("MEGATRON_NVFP4_TEST_CACHE_BYTES"):  # a host's own vary by the second
    KVCacheConfigurator._profile_available_bytes = lambda *_: int(free_bytes)

if __name__ == "__main__":
    reader = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    reader.add_argument("--model-path", default="")
    config = Path(reader.parse_known_args()[0].model_path, "config.json")
    if config.is_file() and b'"index_topk"' in config.read_bytes():
        importlib.import_module("tests.interop.sglang_sparse_attention")
    # Added here, the key is in no process listing.
    if (key := os.environ.get("MEGATRON_NVFP4_ENGINE_KEY")) and "--admin-api-key" not in sys.argv:
        sys.argv += ["--admin-api-key", key]
    sys.argv += filter(None, [os.environ.get("MEGATRON_NVFP4_TEST_FLAG")])
    # SGLang spawns its processes for CUDA's sake. Forked, they need not import everything again.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
