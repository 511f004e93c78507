"""Times a BF16 update of vLLM's model, with the serving plugin and without it, and measures its memory.

    python -m benchmarks.serving.bf16_updates

It calls what verl and NeMo-RL call: `load_weights` for each bucket, then vLLM's post-processing. The buckets
are on the GPU already. Their transfer costs both sides the same, and would bring the ratio nearer to 1.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.serving.server import model_config
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.packing.modelopt import model_tensors

GIB = 2**30


def buckets(shapes, size, device):
    """Views of one buffer, a layer at a time and in it an expert at a time, as Megatron-Bridge sends them."""
    tensors = [
        (name.replace(EXPERT, str(expert)), shape, (name.split(".")[2:3], expert))
        for name, shape in model_tensors(shapes)
        for expert in range(shapes.experts if EXPERT in name else 1)
    ]
    largest = max(math.prod(shape) for _, shape, _ in tensors)
    buffer = torch.randn(max(size // 2, largest), dtype=torch.bfloat16, device=device)
    result, used = [[]], 0
    for name, shape, _ in sorted(tensors, key=lambda one: one[2]):
        if used + math.prod(shape) > len(buffer):
            result, used = [*result, []], 0
        result[-1].append((name, buffer[used : (used := used + math.prod(shape))].view(shape)))
    return result


def measure(folder, recipe, arguments):
    """The median seconds of an update, and the most GPU memory that one took besides the model."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    from tests.interop.vllm_model import build

    flags = ["--model", folder, "--load-format", "dummy", "--skip-tokenizer-init", "--dtype", "bfloat16"]
    if recipe:
        os.environ["MEGATRON_NVFP4_RECIPE"] = recipe
        flags += ["--quantization", "megatron_nvfp4"]
    config, model = build([*flags, "--enforce-eager", *arguments.flags.split()])
    device = next(model.parameters()).device
    update, seconds = buckets(describe_model(folder), arguments.bucket_mib * 2**20, device), []
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with set_current_vllm_config(config):
        for _ in range(1 + arguments.rounds):  # the first compiles kernels
            start = time.perf_counter()
            for bucket in update:
                model.load_weights(bucket)
                torch.cuda.synchronize()  # the sender is about to reuse its buffer
            process_weights_after_loading(model, config.model_config, device)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), torch.cuda.max_memory_allocated() - before


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="configs/models/qwen3-30b-a3b.json")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--recipe", default="nvfp4-rl")
    parser.add_argument("--bucket-mib", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", default="", help="more flags for vLLM")
    arguments, seconds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model_config(arguments)))
        for recipe in (arguments.recipe, None):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                taken, memory = process.submit(measure, folder, recipe, arguments).result()
            seconds.append(taken)
            print(f"{recipe or 'BF16, no plugin'}: {taken:.2f} s, {memory / GIB:.2f} GiB extra", flush=True)
    print(f"With the plugin: {seconds[0] / seconds[1]:.2f} times as long, on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main()
