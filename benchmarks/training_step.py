"""A whole Megatron training step under `nvfp4-rl` against `bf16` on a GPU: time and peak memory.

The model is two layers of Qwen3-30B-A3B, both quantized, with the same share of its vocabulary. A step is
eight microbatches of 8,192 tokens and one update by Adam. It has TransformerEngine's modules if that is
installed. With `--experts 16`, it has the experts and the rows of one rank among eight, without the traffic.
"""

import argparse
import statistics
import time

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE

from benchmarks.measure import gpu_name
from benchmarks.sync_setup import random_model
from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import MicroBatch
from megatron_nvfp4.rl.setup.config import Optimizer
from megatron_nvfp4.trainer.ranks import free_memory, megatron_ranks

SIZES = {"num_hidden_layers": 2, "vocab_size": 6400, "eos_token_id": 0, "bos_token_id": 0}
RECIPES = "bf16", "nvfp4-rl-no-bf16-tail"


def measure(config, recipe, tokens):
    torch.manual_seed(0)
    chunks = random_model(config, Parallelism())
    apply_recipe(chunks, recipe, quiet=True)
    trainer = Trainer(chunks, Optimizer(), config["vocab_size"], temperature=1.0)
    sequences = torch.randint(config["vocab_size"], (8, tokens + 1)).tolist()
    batches = [MicroBatch.of([(one[:1], one[1:])]) for one in sequences]

    def losses(_, logprobs):
        peaks.append(torch.cuda.memory_allocated())
        return -logprobs

    times, peaks = [], []
    for _ in range(5):
        torch.cuda.reset_peak_memory_stats()
        start, resident = time.perf_counter(), torch.cuda.memory_allocated()
        assert trainer.update(batches, losses)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]), torch.cuda.max_memory_allocated(), peaks[-1] - resident


def compare(tokens=8192, **sizes):
    config = read_model_config("configs/models/qwen3-30b-a3b.json") | SIZES | sizes
    with megatron_ranks(Parallelism(), seed=0):
        first = None
        for name in RECIPES:
            seconds, peak, held = measure(config, name, tokens)
            free_memory()
            first = first or seconds
            print(
                f"{name}: {seconds * 1000:.0f} ms, {seconds / first:.3f}x bf16; peak {peak / 2**30:.2f} GiB; "
                f"{held / 2**30:.2f} GiB above the resident state at the end of a forward"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--te", action="store_true", help="stop unless TransformerEngine is installed")
    arguments = parser.parse_args()
    if arguments.te and not HAVE_TE:
        parser.error("Megatron cannot import TransformerEngine.")
    print(f"{gpu_name()}, {'with' if HAVE_TE else 'without'} TransformerEngine, {arguments.experts} experts")
    compare(num_experts=arguments.experts)
