"""A framework's own extension of vLLM's worker, around vLLM's real model on a CPU. See rollouts.py."""

import sys
from multiprocessing.connection import Connection
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import rebuild_tensor
from vllm.config import set_current_vllm_config
from vllm.utils.import_utils import resolve_obj_by_qualname

from tests.interop.vllm_model import build
from tests.support.plugin_engine import contents_of

descriptor, extension, address, *flags = sys.argv[1:]


class Worker(resolve_obj_by_qualname(extension)):
    device, local_rank = torch.device("cpu"), 0

    def _get_zmq_handle(self):
        return address

    get_zmq_address = _get_zmq_handle

    def bytes_served(self):
        model.compute_logits(torch.zeros(1, config.model_config.get_hidden_size(), dtype=torch.bfloat16))
        return contents_of([model.megatron_nvfp4.parameter_map])


config, model = build(["--skip-tokenizer-init", "--enforce-eager", "--load-format", "dummy", *flags])
worker = Worker.__new__(Worker, vllm_config=config) if "verl" in extension else Worker()
worker.model_config = config.model_config
worker.model_runner = SimpleNamespace(model=model, vllm_config=config, model_config=config.model_config)

# Their transfers wait for a GPU, and NeMo-RL's opens its buffer through CUDA IPC.
for name in ("synchronize", "ipc_collect", "empty_cache", "current_stream"):
    patch(f"torch.cuda.{name}").start()
if "nemo_rl" in extension:
    opened = lambda handle, device: rebuild_tensor(*handle[0])  # noqa: E731
    patch(f"{extension.rpartition('.')[0]}.rebuild_cuda_tensor_from_ipc", opened).start()

trainer = Connection(int(descriptor))
with set_current_vllm_config(config):
    while True:
        method, options = trainer.recv()
        try:
            trainer.send(getattr(worker, method)(**options))
        except Exception as error:
            trainer.send(RuntimeError(f"{type(error).__name__}: {error}"))
