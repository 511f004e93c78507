"""BF16 through each of vLLM's own ways to load weights. Run in vLLM's environment by test_bf16_updates.py.

Arguments: the folder of `a`, `b`, `fp8` and their exports, then vLLM's flags.
"""

import os
import random
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.v1.worker.gpu_worker import Worker

from megatron_nvfp4 import InputError, RunError
from tests.interop.vllm_collective import broadcast_update
from tests.interop.vllm_model import build
from tests.support.plugin_engine import contents_of
from tests.sync.cases import as_bytes, stacked, tensors_in

folder, flags = Path(sys.argv[1]), ["--skip-tokenizer-init", "--enforce-eager", *sys.argv[2:]]
a, b = tensors_in(folder / "a"), tensors_in(folder / "b")
x, probs, chosen = torch.randn(5, 64).bfloat16(), torch.rand(5, 2), torch.rand(5, 4).argsort(1)[:, :2]


@contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"Nothing was raised about '{pattern}'.")


def experts_result(model):
    return model.model.layers[0].mlp.experts.routed_experts.forward_modular(x, probs, chosen)


def assert_serves(model, name):
    """Its bytes are the export's, and its experts compute what those of a server on the export do."""
    assert experts_result(model).equal(on_export[name])
    model.compute_logits(x)
    expected = {key: data for key, (*_, data) in as_bytes(tensors_in(folder / f"{name}.export")).items()}
    assert contents_of([model.megatron_nvfp4.parameter_map]) == expected


def send(model, tensors):
    shuffled = random.sample(list(tensors.items()), len(tensors))
    for start in range(0, len(shuffled), 5):
        model.load_weights(weights=shuffled[start : start + 5])


def sleep(level):
    """vLLM's allocator needs a GPU, so this spoils what that would free."""
    Worker.sleep(None, level)
    for parameter in model.parameters() if level == 2 else ():
        parameter.data.view(torch.uint8).fill_(0x55)


on_export = {name: experts_result(build(["--model", folder / f"{name}.export", *flags])[1]) for name in "ab"}
on_export["fp8"] = experts_result(build(["--model", folder / "fp8.export", *flags])[1])
assert not on_export["a"].equal(on_export["b"])
for name in ("a", "fp8"):
    assert_serves(build(["--model", folder / name, *flags, "--load-format", "megatron_nvfp4"])[1], name)
with raises(InputError, "would serve .* in BF16"):
    build(["--model", folder / "a", "--skip-tokenizer-init", "--enforce-eager"])
with patch.dict(os.environ, MEGATRON_NVFP4_RECIPE="nvfp4-w4a16"), raises(InputError, "was exported under"):
    build(["--model", folder / "a.export", *flags])

Worker.sleep = lambda worker, level: None
config, model = build(["--model", folder / "a", *flags, "--load-format", "dummy"])
model.compute_logits(x)  # as the warm-up does
with set_current_vllm_config(config):
    send(model, b)
    assert_serves(model, "b")

    # As /reload_weights and /update_weights do.
    reload.initialize_layerwise_reload(model)
    send(model, stacked(a))
    reload.finalize_layerwise_reload(model, config.model_config)
    assert_serves(model, "a")

    send(model, {name: one for name, one in b.items() if "layers.0.mlp.experts.1.up_proj" not in name})
    with raises(RunError, "experts.1.gate_proj.weight came without"):
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    with raises(RunError, "experts.1.gate_proj.weight came without"):
        model.compute_logits(x)
    send(model, b)
    sleep(1)
    assert_serves(model, "b")

    sleep(2)
    with raises(RunError, "discarded its weights"):
        model.compute_logits(x)
    send(model, a)
    process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    assert_serves(model, "a")

# With this flag, 0.35 reloads in place instead of layer by layer.
config, model = build(["--model", folder / "a", *flags, "--weight-transfer-config", '{"backend": "nccl"}'])
with set_current_vllm_config(config):
    for name, tensors, packed in (("b", b, False), ("a", stacked(a), True), ("b", b, True)):
        broadcast_update(config, model, dict(random.sample(list(tensors.items()), len(tensors))), packed)
        assert_serves(model, name)
        sleep(2)
