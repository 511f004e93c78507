"""Times a BF16 update of an engine's model, with the serving plugin and without it, and measures its memory.

    python -m benchmarks.serving.bf16_updates [--engine sglang]

In vLLM it calls what verl and NeMo-RL call: `load_weights` for each bucket, then vLLM's post-processing. The
buckets are on the GPU already. Their transfer costs both sides the same, and would bring the ratio nearer to
1. A real SGLang server gets them as miles sends them, flat and through CUDA IPC, with a request for each.
"""

import base64
import math
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import torch

from benchmarks.serving.server import Server, command_line, model_config, weightless_checkpoint, work_folder
from megatron_nvfp4.engines.sglang.tensors import _pickled, _SharedGpuMemory
from megatron_nvfp4.engines.sglang.transport import FLAT_BUCKET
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
        if used and used + math.prod(shape) > size // 2:  # a larger tensor travels alone
            result, used = [*result, []], 0
        result[-1].append((name, buffer[used : (used := used + math.prod(shape))].view(shape)))
    return result


def vllm_flags(folder, recipe, arguments):
    flags = ["--model", str(folder), "--load-format", "dummy", "--skip-tokenizer-init", "--dtype", "bfloat16"]
    flags += ["--quantization", "megatron_nvfp4"] if recipe else []
    return [*flags, "--enforce-eager", *arguments.flags.split()]


def prepare_vllm(folder, recipe, arguments):
    """Most of a start needs no GPU memory, so both contenders do it at once."""
    if recipe:
        os.environ["MEGATRON_NVFP4_RECIPE"] = recipe
    from tests.interop.vllm_model import configure

    configure(vllm_flags(folder, recipe, arguments))


def in_vllm(folder, recipe, arguments):
    """The median seconds of an update, and the most GPU memory that one took besides the model."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    from tests.interop.vllm_model import build

    def timed_update():
        # A receiver makes new views for each update, so nothing that was remembered about a tensor helps.
        received = [[(name, one.detach()) for name, one in bucket] for bucket in update]
        start = time.perf_counter()
        for bucket in received:
            model.load_weights(bucket)
            torch.cuda.synchronize()  # the sender is about to reuse its buffer
        process_weights_after_loading(model, config.model_config, device)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    config, model = build(vllm_flags(folder, recipe, arguments))
    device = next(model.parameters()).device
    update = buckets(describe_model(folder), int(arguments.bucket_mib * 2**20), device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with set_current_vllm_config(config):
        seconds = [timed_update() for _ in range(1 + arguments.rounds)]  # the first compiles kernels
    return statistics.median(seconds[1:]), torch.cuda.max_memory_allocated() - before


def in_sglang(folder, recipe, arguments):
    """As `in_vllm`. The server's allocator keeps what an update took, so the GPU's free memory shows it."""
    on_gpu, seconds = torch.cuda.is_available(), []
    free = (lambda: torch.cuda.mem_get_info()[0]) if on_gpu else (lambda: 0)
    flags = ["--load-format", "dummy", "--max-total-tokens", 4096, "--mem-fraction-static", 0.9]
    with Server(arguments, folder, recipe or "bf16", *flags, plugin=bool(recipe)) as server:
        server.wait()
        size = int(arguments.bucket_mib * 2**20)
        update, before = buckets(describe_model(folder), size, "cuda" if on_gpu else "cpu"), free()
        for _ in range(1 + arguments.rounds):
            requests = [flat_request(bucket) for bucket in update]
            start = time.perf_counter()
            has_sessions = server.post("begin_weight_update", {}).is_success  # from 1.0 on
            for request in requests:
                server.post("update_weights_from_tensor", request).raise_for_status()
            if has_sessions:
                server.post("end_weight_update", {}).raise_for_status()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[1:]), before - free()


def flat_request(bucket):
    """A handle to GPU memory serves for one request."""
    flat, entries = bucket[0][1]._base.view(torch.uint8), []
    for name, one in bucket:
        start = one.storage_offset() * one.itemsize
        place = {"start_idx": start, "end_idx": start + one.nbytes, "numel": one.nbytes}
        entries.append(SimpleNamespace(name=name, dtype=one.dtype, shape=one.shape, **place))
    content = {"flattened_tensor": _SharedGpuMemory(flat) if flat.is_cuda else flat, "metadata": entries}
    return {"serialized_named_tensors": [base64.b64encode(_pickled(content)).decode()], **FLAT_BUCKET}


def main():
    parser = command_line(__doc__, layers=48)
    parser.add_argument("--engine", choices=["vllm", "sglang"], default="vllm")
    parser.add_argument("--bucket-mib", type=float, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, seconds = parser.parse_args(), []
    measure = in_vllm if arguments.engine == "vllm" else in_sglang
    with work_folder(arguments) as folder:
        contenders = [
            (
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")),
                weightless_checkpoint(folder / name, model_config(arguments), "bf16"),
                recipe,
            )
            for name, recipe in (("plugin", arguments.recipe), ("stock", None))
        ]
        if arguments.engine == "vllm":
            for start in [process.submit(prepare_vllm, *given, arguments) for process, *given in contenders]:
                start.result()
        for process, model, recipe in contenders:
            with process:  # its end frees the GPU for the next
                taken, memory = process.submit(measure, model, recipe, arguments).result()
            seconds.append(taken)
            print(f"{recipe or 'BF16, no plugin'}: {taken:.2f} s, {memory / GIB:.2f} GiB extra", flush=True)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    print(f"With the plugin: {seconds[0] / seconds[1]:.2f} times as long, on {device}")


if __name__ == "__main__":
    main()
