"""An engine's rank receives from every trainer rank through one communicator."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

from megatron_nvfp4.models.memory import COMMUNICATOR_BYTES
from megatron_nvfp4.targets.engine import NCCL_VARIABLES
from megatron_nvfp4.transfer.transports import Meeting, PeerGroup
from tests.gpu.jobs import Process, places

SIZE = 2**24


def bytes_on_the_gpu():
    """Of this process, with what NCCL holds outside PyTorch's allocator."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return int(used[str(os.getpid())]) * 2**20 - torch.cuda.memory_reserved()


def member(port, senders, sender):
    """Prints what each of two groups costs. The first also pays for loading NCCL's kernels."""
    device, meeting = torch.device("cuda", 0), Meeting("127.0.0.1", port, [[*range(senders)]] * 2, True, 300)
    messages = [torch.full([SIZE], rank, dtype=torch.uint8, device=device) for rank in range(senders)]
    groups, sizes = [], [bytes_on_the_gpu()]
    for engine_rank in range(2):
        groups.append(PeerGroup(meeting, engine_rank, sender, device))
        if sender is None:
            assert all(
                groups[-1].receive(SIZE, rank, device).equal(messages[rank]) for rank in range(senders)
            )
        else:
            groups[-1].send(messages[sender])
        sizes.append(bytes_on_the_gpu())
    print("\nsizes", json.dumps([sizes[1] - sizes[0], sizes[2] - sizes[1]]))
    store = dist.TCPStore("127.0.0.1", port)
    store.set(f"done {sender}", "")
    store.wait([f"done {other}" for other in (None, *range(senders))])
    for group in groups:
        group.close()


def costs(senders, folder):
    """The engine rank's, then each sender's."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    with ExitStack() as stack:
        members = []
        for sender, place in zip([None, *range(senders)], places("cuda", senders + 1), strict=True):
            command = [sys.executable, "-m", "tests.gpu.test_peer_group", json.dumps([port, senders, sender])]
            log = folder / f"{sender}-of-{senders}.log"
            members.append(stack.enter_context(Process(command, log, place | NCCL_VARIABLES)))
        for process in members:
            assert process.wait(300) == 0, process.output
    del store
    return [json.loads(process.output.split("\nsizes ")[1].splitlines()[0]) for process in members]


@pytest.mark.gpu
def test_an_engine_rank_s_memory_does_not_grow_with_the_trainer_s_ranks(tmp_path):
    few, many = costs(2, tmp_path), costs(6, tmp_path)
    print(f"With 2 senders: {few}. With 6: {many}.")
    # Within a node, which has at most 8 GPUs, NCCL has a buffer for each peer.
    allowed = 2**23 if torch.cuda.device_count() == 1 else 2**27
    assert many[0][0] <= few[0][0] + allowed
    assert max(further for _, further in many[1:]) <= COMMUNICATOR_BYTES


if __name__ == "__main__":
    member(*json.loads(sys.argv[1]))
