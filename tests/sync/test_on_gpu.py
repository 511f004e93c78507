"""The CUDA paths, as far as one GPU can show them."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.sglang.tensors import Tensors
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.sync import WeightSync, export_checkpoint
from tests.support.models import config_of, layout, megatron_model
from tests.sync.cases import Recorder, as_bytes, assert_same, random_tensors, save, tensors_in

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]

CONFIG = config_of("qwen3_moe")
# As SGLang does, the reader finds the GPU by its UUID.
READ_THROUGH_IPC = """
import base64, pickle, sys, torch
from torch.multiprocessing import reductions
rebuild, uuids = reductions.rebuild_cuda_tensor, [str(torch.cuda.get_device_properties(0).uuid)]
reductions.rebuild_cuda_tensor = lambda *given: rebuild(*given[:6], uuids.index(given[6]), *given[7:])
flat = pickle.loads(base64.b64decode(sys.stdin.read()))["flattened_tensor"]
sys.stdout.buffer.write(flat.cpu().numpy().tobytes())
"""


def test_sync_and_export_agree_on_a_gpu(tmp_path):
    weights = save(tmp_path / "model", CONFIG, random_tensors(CONFIG))
    export_checkpoint(weights, tmp_path / "out", "nvfp4-rl", device="cuda")
    with layout():
        chunks, engine = megatron_model(read_model_config(weights), weights=weights), Recorder(check="probe")
        plan = apply_recipe(chunks, "nvfp4-rl", quiet=True)
        with WeightSync(chunks, plan, [engine], weights, bucket_bytes=20_000, staging_bytes=1) as sync:
            sync.update()
    assert_same(engine.received, as_bytes(tensors_in(tmp_path / "out")))
    assert torch.tensor(engine.probe.logprobs).isfinite().all()


def test_another_process_reads_a_bucket_in_place():
    server, requests = Server("SGLang", "http://127.0.0.1:9", 60), []
    server.post = lambda route, body, *_: requests.append((route, body))
    manifest = SimpleNamespace(
        device=torch.device("cuda"), plan=SimpleNamespace(precisions=set), shapes=SimpleNamespace(experts=4)
    )
    transport = Tensors(server, None)
    transport.connect({"tp_size": 1, "pp_size": 1, "ep_size": 1, "device": "cuda"}, manifest)
    data = torch.randint(256, (4096,), dtype=torch.uint8, device="cuda")
    transport.send(SimpleNamespace(data=data, bucket=SimpleNamespace(entries=[])))
    [payload] = requests[0][1]["serialized_named_tensors"]
    reader = subprocess.run(
        [sys.executable, "-c", READ_THROUGH_IPC], input=payload.encode(), capture_output=True
    )
    assert reader.stdout == data.cpu().numpy().tobytes(), reader.stderr.decode()
