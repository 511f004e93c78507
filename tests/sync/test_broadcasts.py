"""Another process receives the very bytes that each way of sending between ranks is given.

NCCL refuses two ranks on one GPU of one host. So the receiver claims another host, and NCCL uses sockets.
"""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.sglang.broadcast import Broadcast
from megatron_nvfp4.engines.vllm.nccl import Communicator
from megatron_nvfp4.targets.engine import NCCL_VARIABLES

SIZE = 4096
ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
AS_SGLANG = f"""
import json, sys, torch, torch.distributed as dist
asked = json.loads(sys.argv[1])
name, on_gpu = asked["group_name"], asked["backend"] == "nccl"
device, store = "cuda" if on_gpu else "cpu", dist.TCPStore(asked["master_address"], asked["master_port"], 2)
for prefix in (name, name + "/", device + "/"):
    store = dist.PrefixStore(prefix, store)
group = (dist.ProcessGroupNCCL if on_gpu else dist.ProcessGroupGloo)(store, asked["rank_offset"], 2)
data = torch.zeros({SIZE}, dtype=torch.uint8, device=device)
group.broadcast([data]).wait()
print(data.cpu().numpy().tobytes().hex(), flush=True)
"""
AS_VLLM = f"""
import ctypes, sys, torch
from megatron_nvfp4.engines.vllm.nccl import _UniqueId, _call
warm_up, data = torch.zeros(1, device="cuda"), torch.zeros({SIZE}, dtype=torch.uint8, device="cuda")
group, unique_id = ctypes.c_void_p(), _UniqueId.from_buffer_copy(bytes.fromhex(sys.argv[1]))
_call("ncclCommInitRank", ctypes.byref(group), 2, unique_id, 1)
for name, tensor, kind in (("ncclAllReduce", warm_up, 7), ("ncclBroadcast", data, 1)):
    address = ctypes.c_void_p(tensor.data_ptr())
    _call(name, address, address, ctypes.c_size_t(len(tensor)), kind, 0, group, ctypes.c_void_p())
print(data.cpu().numpy().tobytes().hex(), flush=True)
"""


@pytest.fixture
def receive(monkeypatch):
    started = []
    for name, value in (ON_LOOPBACK | NCCL_VARIABLES).items():
        monkeypatch.setenv(name, value)

    def start(program, argument):
        command, variables = [sys.executable, "-c", program, argument], os.environ | {"NCCL_HOSTID": "other"}
        started.append(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def assert_received(process, data):
    assert process.stdout.readline().strip() == data.cpu().numpy().tobytes().hex()


@pytest.mark.filterwarnings("ignore:This process has NCCL")
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_sglang_s_broadcast(receive, device):
    server, receivers = Server("SGLang", "http://127.0.0.1:9", 120), []

    def post(route, body, *_):
        if route == "init_weights_update_group":
            receivers.append(receive(AS_SGLANG, json.dumps(body)))

    server.post, transport = post, Broadcast(server, pause=lambda: None)
    manifest = SimpleNamespace(
        device=torch.device(device), plan=SimpleNamespace(precisions=set), shapes=SimpleNamespace(experts=4)
    )
    transport.connect({"tp_size": 1, "pp_size": 1, "ep_size": 1, "device": device}, manifest)
    for _ in range(2):  # a group that was dropped can be formed again
        data = torch.randint(256, (SIZE,), dtype=torch.uint8, device=device)
        transport.send(SimpleNamespace(data=data, bucket=SimpleNamespace(entries=[])))
        assert_received(receivers[-1], data)
        transport.drop()


@pytest.mark.gpu
def test_vllm_s_broadcast(receive):
    group = Communicator(2, torch.device("cuda", 0))
    receiver = receive(AS_VLLM, group.unique_id.hex())
    data = torch.randint(256, (SIZE,), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    group.join()
    group.broadcast(data)
    assert_received(receiver, data)
    group.abort()
