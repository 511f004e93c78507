"""Packs a whole model for a rollout engine on one GPU, beside a plain copy and a tensor-by-tensor sender.

    python -m benchmarks.sync [--model CONFIG] [--recipe RECIPE]

The weights are random. The engine drops each bucket, so no network is timed. Without a GPU, this only
lays out the buckets, for a model whose memory is never touched.
"""

import argparse
import statistics
import time

import torch

from benchmarks.measure import print_kernels
from benchmarks.sync_setup import Sink, random_model, unfilled_model
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.planning import footprint
from megatron_nvfp4.numerics import NVFP4, quantize, reference
from megatron_nvfp4.packing.modelopt import outer_scale
from megatron_nvfp4.sync import WeightSync
from megatron_nvfp4.trainer.ranks import current_device, megatron_ranks
from megatron_nvfp4.trainer.shards import local_shards

GIB = 2**30


def milliseconds(call, rounds):
    """Wall-clock median, lowest and highest, after a round that warms up."""
    times = []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:]), min(times[1:]), max(times[1:])


def plain_copy(size):
    """The fastest copy of that many bytes: flat, 4 GiB at a time, since two models do not fit."""
    source = torch.randint(256, (min(size, 4 * GIB),), dtype=torch.uint8, device=current_device())
    target = torch.empty_like(source)

    def copy():
        for start in range(0, size, len(source)):
            target[: size - start].copy_(source[: size - start])

    return copy


def tensor_by_tensor(shards, plan):
    """With the same kernels: each matrix on its own, and a fresh tensor for each of an engine's names."""
    for shard in shards:
        weight = shard.weight
        fmt = plan.precision(weight.layer, weight.role).numerics.weights if shard.linears else None
        parts = 2 if weight.role.endswith("fc1") else 3 if weight.role == "attention.qkv" else 1
        for tensor in shard.tensors:
            fields = [shard.join([tensor.detach()])]
            if fmt is not None:
                packed = quantize(fields[0], fmt)
                fields = [packed.codes, packed.scales]
                if isinstance(fmt, NVFP4):
                    fields += [
                        outer_scale(packed.amax, fmt.ceiling).expand(parts),
                        packed.amax.new_ones(parts),
                    ]
            yield from (part.clone() for field in fields for part in field.chunk(parts))


def count_exact_experts(sync, sink, shards):
    """Compares the last expert of every packed block with the plain PyTorch definition."""
    experts = {(shard.weight.layer, shard.weight.role): shard.tensors for shard in shards}
    equal = []

    def compare(filled):
        for block in filled.bucket.blocks:
            if block.weight.experts and isinstance(block.format, NVFP4):
                matrix = experts[block.weight.layer, block.weight.role][block.weight.experts[-1]].detach()
                amax = matrix.abs().max().float()
                codes, scales = reference.quantize_nvfp4(matrix, amax.expand(len(matrix)), block.format)
                sent = {field: filled.stacks[block, field][-1] for field in block.fields}
                equal.append(
                    sent["weight"].equal(codes)
                    and sent["weight_scale"].view(torch.uint8).equal(scales)
                    and bool((sent["weight_scale_2"].cpu() == amax.cpu() / block.format.ceiling).all())
                )

    sink.inspect = compare
    sync.update()
    return sum(equal), len(equal)


def report_layout(config, plan):
    with WeightSync(unfilled_model(config, Parallelism()), plan, [Sink()], config) as sync:
        buckets, buffers = sync._manifest.buckets, sync._packer.filled[: sync._packer.buffers]
        size, sent = footprint(plan, describe_model(config)), sum(bucket.nbytes for bucket in buckets)
        print(
            f"an update is {sent:,} bytes ({sent / GIB:.2f} GiB) and "
            f"{sum(len(b.entries) for b in buckets):,} tensors in {len(buckets)} transfers; the plan has "
            f"{size.packed_bytes:,} bytes, and BF16 is {size.bf16_bytes / GIB:.2f} GiB; the {len(buffers)} "
            f"buffers take {sum(b.data.untyped_storage().nbytes() for b in buffers) / GIB:.2f} GiB"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="configs/models/qwen3-30b-a3b.json")
    parser.add_argument("--recipe", default="nvfp4-rl")
    arguments = parser.parse_args()
    config = read_model_config(arguments.model)
    plan = plan_model(arguments.recipe, config)
    size, on_gpu = footprint(plan, describe_model(config)), torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else "CPU", f"torch {torch.__version__}")

    with megatron_ranks(Parallelism(), seed=0):
        if not on_gpu:
            return report_layout(config, plan)
        copy = milliseconds(plain_copy(size.bf16_bytes), 7)
        torch.cuda.empty_cache()
        chunks, sink = random_model(config, Parallelism()), Sink()
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        with WeightSync(chunks, plan, [sink], config) as sync:
            ours, result = milliseconds(sync.update, 7), sync.update()
            extra = torch.cuda.max_memory_allocated() - resident
            for name, (median, low, high) in {"plain copy": copy, "sync": ours}.items():
                print(f"{name}: {median:.1f} ms ({low:.1f} to {high:.1f}), {median / copy[0]:.2f}x the copy")
            print(
                f"sent {result.bytes_sent:,} bytes ({result.bytes_sent / GIB:.2f} GiB) in {result.transfers} "
                f"transfers; the plan has {size.packed_bytes:,}, and BF16 is {size.bf16_bytes / GIB:.2f} "
                f"GiB\nextra GPU memory at the peak: {extra / GIB:.2f} GiB"
            )
            print_kernels("An update", sync.update)
            shards = local_shards(chunks, describe_model(config))
            exact, compared = count_exact_experts(sync, sink, shards)
            print(f"{exact} of {compared} sampled experts equal the reference")
        counts = []
        median, *_ = milliseconds(lambda: counts.append(sum(1 for _ in tensor_by_tensor(shards, plan))), 2)
        print(f"tensor by tensor: {median:.0f} ms, {median / ours[0]:.1f}x the sync, {counts[0]:,} transfers")
    raise SystemExit(exact != compared)


if __name__ == "__main__":
    main()
