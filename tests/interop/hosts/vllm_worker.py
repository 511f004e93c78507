"""A framework's own extension of vLLM's worker, around vLLM's real model on a CPU. See rollouts.py."""

import sys
from multiprocessing.connection import Connection
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import rebuild_tensor
from vllm.config import set_current_vllm_config
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu_worker import Worker as GpuWorker

from tests.interop.gloo_for_nccl import Communicator, without_streams
from tests.interop.vllm_model import build
from tests.support.plugin_engine import contents_of

descriptor, extension, address, *flags = sys.argv[1:]


class Worker(resolve_obj_by_qualname(extension)):
    device, local_rank = torch.device("cpu"), 0

    def _get_zmq_handle(self):
        return address

    get_zmq_address = _get_zmq_handle

    def join(self, meeting):
        self.model_update_group = Communicator(meeting, 1)

    def lose_weights(self):
        """A sleep at level 2. vLLM's allocator needs a GPU, so this spoils what that would free."""
        GpuWorker.sleep(self, 2)
        for parameter in model.parameters():
            parameter.data.view(torch.uint8).fill_(0x55)

    def bytes_served(self):
        model.compute_logits(torch.zeros(1, config.model_config.get_hidden_size(), dtype=torch.bfloat16))
        return contents_of([model.megatron_nvfp4.parameter_map])


GpuWorker.sleep = lambda worker, level: None
config, model = build(["--skip-tokenizer-init", "--enforce-eager", "--load-format", "dummy", *flags])
worker = Worker.__new__(Worker, vllm_config=config) if "verl" in extension else Worker()
worker.model_config = config.model_config
worker.model_runner = SimpleNamespace(model=model, vllm_config=config, model_config=config.model_config)

# Their transfers wait for a GPU, and NeMo-RL's opens its buffer through CUDA IPC.
for name in ("synchronize", "ipc_collect"):
    patch(f"torch.cuda.{name}").start()
if "nemo_rl" in extension:
    opened = lambda handle, device: rebuild_tensor(*handle[0])  # noqa: E731
    patch(f"{extension.rpartition('.')[0]}.rebuild_cuda_tensor_from_ipc", opened).start()
    patch("nemo_rl.utils.packed_tensor.get_target_packed_tensor_size", lambda: 40_000).start()

trainer = Connection(int(descriptor))
with set_current_vllm_config(config), without_streams():
    while True:
        method, options = trainer.recv()
        try:
            trainer.send(getattr(worker, method)(**options))
        except Exception as error:
            trainer.send(RuntimeError(f"{type(error).__name__}: {error}"))
