"""Bytes moved and peak memory on eight CPU ranks: the sync against gathering BF16 and quantizing then.

    python -m benchmarks.sync_ranks

Bytes are what the kernel saw each process write, which includes gloo's headers. Memory is the rise of
a process's resident set, buffers included. The baselines drop what they pack, where the sync also
fills two buffers for an engine. Each method runs in processes of its own. Linux only.
"""

import ctypes
import os
import re
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.sync_setup import Sink, random_model
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.planning import footprint
from megatron_nvfp4.numerics.quantizer import quantize_experts
from megatron_nvfp4.sync import WeightSync
from megatron_nvfp4.trainer.ranks import gather_from_all, megatron_ranks
from megatron_nvfp4.trainer.shards import local_shards

RANKS, MIB = 8, 2**20
# The BF16 size of a layer's fc1, which is what the baselines gather at a time.
BUCKET = 32 * MIB
CONFIG = read_model_config("configs/models/qwen3-30b-a3b.json") | {
    "num_hidden_layers": 12,
    "hidden_size": 512,
    "num_attention_heads": 4,
    "num_experts": 64,
    "moe_intermediate_size": 256,
    "vocab_size": 8192,
}
PLAN = plan_model("nvfp4-rl", CONFIG)
_MMAP_THRESHOLD = -3  # of glibc's mallopt


def sharded(chunks, bucket):
    WeightSync(chunks, PLAN, [Sink()], CONFIG, bucket_bytes=bucket, staging_bytes=2 * bucket).update()


def gather_then_quantize(chunks, to_all):
    for shard in local_shards(chunks, describe_model(CONFIG)):
        if shard.weight.experts is None:
            continue  # rank 0 has these already
        local, receiving = torch.stack(shard.tensors), to_all or dist.get_rank() == 0
        parts = [torch.empty_like(local) for _ in range(RANKS)] if receiving else None
        dist.all_gather(parts, local) if to_all else dist.gather(local, parts)
        fmt = PLAN.precision(shard.weight.layer, shard.weight.role).numerics.weights
        if dist.get_rank() == 0 and fmt is not None:
            quantize_experts([matrix for part in parts for matrix in part], fmt)
        del parts


METHODS = {
    "sync, as many bytes at a time": lambda chunks: sharded(chunks, BUCKET),
    "sync, as many weights at a time": lambda chunks: sharded(chunks, BUCKET * 9 // 32),
    "all-gather, then quantize": lambda chunks: gather_then_quantize(chunks, to_all=True),
    "gather to rank 0, then quantize": lambda chunks: gather_then_quantize(chunks, to_all=False),
}


def counter(file, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


@torch.no_grad()
def measure(rank, store, name):
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    with megatron_ranks(Parallelism(expert=RANKS), seed=0):
        chunks = random_model(CONFIG, Parallelism(expert=RANKS))
        quantize_experts(
            [torch.ones(16, 16).bfloat16()], PLAN.precision(0, "routed_experts.fc1").numerics.weights
        )
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        written, resident = counter("io", "wchar"), counter("status", "VmRSS")
        METHODS[name](chunks)
        dist.barrier()
        figures = gather_from_all(
            (counter("io", "wchar") - written, (counter("status", "VmHWM") - resident) / 1024)
        )
    if rank == 0:
        moved, peaks = zip(*figures, strict=True)
        print(
            f"{name}: {sum(moved) / MIB:.0f} MiB moved; peak {peaks[0]:.0f} MiB on rank 0, "
            f"{max(peaks[1:]):.0f} on the others"
        )


def main():
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 65536)  # so that freed tensors leave the resident set
    size = footprint(PLAN, describe_model(CONFIG))
    print(
        f"{size.bf16_bytes / MIB:.0f} MiB in BF16, {size.packed_bytes / MIB:.0f} packed, over {RANKS} expert "
        "ranks"
    )
    for name in METHODS:
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.start_processes(
                measure, (f"{scratch}/store", name), RANKS, start_method="fork"
            )


if __name__ == "__main__":
    main()
