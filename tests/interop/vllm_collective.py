"""An update through vLLM's own NCCL weight transfer, in each tested release. See gloo_for_nccl.py."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer
from vllm.v1.worker.gpu_worker import Worker

from megatron_nvfp4.serving.vllm.versions import is_before_0_35
from megatron_nvfp4.transfer.regions import type_name
from tests.interop.gloo_for_nccl import Communicator, without_streams

BUFFER_BYTES = 40_000


def broadcast_update(config, model, tensors, packed):
    engine, session = receiver(config, model)
    update = {
        "names": list(tensors),
        "dtype_names": [type_name(tensor.dtype) for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }
    # 0.35 is told these once, when the group forms.
    (update if is_before_0_35() else vars(engine)).update(
        packed=packed, packed_buffer_size_bytes=BUFFER_BYTES
    )
    with tempfile.TemporaryDirectory() as folder, without_streams(), ThreadPoolExecutor(1) as pool:
        meet = partial(Communicator, Path(folder, "store"))
        sent = pool.submit(lambda: send(meet(0), tensors, packed))
        engine.model_update_group = meet(1)
        session.start_weight_update()
        session.update_weights(update)
        session.finish_weight_update()
        sent.result()
        engine.model_update_group = None


def receiver(config, model):
    """The transfer engine, and what begins and ends its updates: in 0.24 the worker, and later itself."""
    transfer, device = config.weight_transfer_config, torch.device("cpu")
    if hasattr(NCCLWeightTransferEngine, "start_weight_update"):
        engine = NCCLWeightTransferEngine(transfer, config, device, model)
        return engine, engine
    worker = Worker.__new__(Worker)
    worker.weight_transfer_engine = NCCLWeightTransferEngine(transfer, config.parallel_config, model)
    worker.model_runner, worker.model_config = SimpleNamespace(model=model), config.model_config
    worker.device, worker._weight_update_active = device, False
    return worker.weight_transfer_engine, worker


def send(group, tensors, packed):
    if packed:
        packed_nccl_broadcast_producer(iter(tensors.items()), group, 0, lambda one: one[1], BUFFER_BYTES)
    for tensor in () if packed else tensors.values():
        group.broadcast(tensor, 0)
