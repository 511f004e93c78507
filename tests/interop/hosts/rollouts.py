"""What the checks of the frameworks' weight updates share. They run in the trainer's environment."""

import os
import site
import subprocess
from contextlib import contextmanager
from multiprocessing import Pipe
from unittest.mock import patch

import torch

from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.numerics.quantizer import quantize_experts
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.settings import Request
from megatron_nvfp4.trainer.shards import local_shards
from tests.interop.environments import HERE, vllm_variables
from tests.interop.sglang_server import SGLangServer

# The frameworks import parts of their engine in the trainer too.
site.addsitedir(os.environ["ENGINE_PATH"].partition(os.pathsep)[0])

RECIPE = "nvfp4-rl"
PROVED = "matrices in 'nvfp4-rl' have the trainer's digests"
# It changes a model's modules just as `triton` does, which a GPU before Blackwell gets.
PORTABLE_BACK_END = "MEGATRON_NVFP4_BACKEND", "reference"


def emitted(target, weights):
    shapes = describe_model(weights)
    return emit(target, Request(plan=plan_model(RECIPE, shapes), shapes=shapes, plugin=True))


def assert_holds_trainer_s_experts(served, chunks, weights):
    """`served` has each tensor's bytes. The trainer's come from its own parameters, not its export."""
    shapes, compared = describe_model(weights), 0
    plan = plan_model(RECIPE, shapes)
    for shard in local_shards(chunks, shapes):
        role, layer = shard.weight.role, shard.weight.layer
        if role.startswith("routed_experts") and (fmt := plan.precision(layer, role).numerics.weights):
            packed = quantize_experts([tensor.detach() for tensor in shard.tensors], fmt)
            parts = ("gate", "up") if role.endswith("fc1") else ("down",)
            for expert in range(shapes.experts):
                for field, stack in (("weight", packed.codes), ("weight_scale", packed.scales)):
                    names = [
                        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.{field}" for part in parts
                    ]
                    assert b"".join(served[name] for name in names) == stack[expert].numpy().tobytes()
                    compared += 1
    assert compared


class VllmWorker:
    def __init__(self, connection, log):
        self._connection, self.log = connection, log

    def start(self, method, **options):
        self._connection.send((method, options))

    def result(self):
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise AssertionError(self.log.read_text()[-4000:]) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def call(self, method, **options):
        self.start(method, **options)
        return self.result()


@contextmanager
def vllm_worker(extension, address, weights, flags, variables):
    """test_hosts.py names the engine's interpreter, and the path that has the framework."""
    ours, theirs = Pipe()
    python, path = os.environ["ENGINE_PYTHON"], os.environ["ENGINE_PATH"]
    command = [python, "-P", HERE / "hosts/vllm_worker.py", str(theirs.fileno()), extension, address]
    log, env = weights.with_name("engine.log"), vllm_variables(**variables) | {"PYTHONPATH": path}
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "pass_fds": [theirs.fileno()], "env": env}
        process = subprocess.Popen([*command, "--model", weights, *flags], **options)
    theirs.close()
    try:
        yield VllmWorker(ours, log)
    finally:
        process.kill()
        process.wait()


def sglang_server(weights, flags, variables):
    """Without a key, as the frameworks start it."""
    python = os.environ["ENGINE_PYTHON"]
    with patch("tests.interop.sglang_server.pinned_python", lambda _: python):
        return SGLangServer(weights, weights.parent, *flags, release="pinned", **variables)


def share_cpu_tensors_with_sglang(monkeypatch):
    """Its serializer expects a CUDA tensor's handle."""
    torch.multiprocessing.set_sharing_strategy("file_system")
    monkeypatch.setattr("sglang.srt.utils.patch_torch._modify_tuple", lambda arguments, *_: arguments)


def pytorch_s_optimizer(monkeypatch):
    """What Megatron falls back to without TransformerEngine, whose Adam and norms are GPU kernels."""
    from megatron.core import optimizer, utils

    monkeypatch.setattr(optimizer, "USING_PYTORCH_OPTIMIZER", True)
    monkeypatch.setattr(optimizer.clip_grads, "multi_tensor_applier", utils.local_multi_tensor_applier)
    monkeypatch.setattr(optimizer.clip_grads, "l2_norm_impl", utils.local_multi_tensor_l2_norm)
    monkeypatch.setattr(optimizer.clip_grads, "multi_tensor_scale_impl", utils.local_multi_tensor_scale)
    monkeypatch.setattr(optimizer.clip_grads, "multi_tensor_scale_tensor_impl", None, raising=False)
