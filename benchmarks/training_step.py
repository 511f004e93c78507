"""A whole Megatron training step under `nvfp4-rl` against `bf16` on a GPU: time and peak memory.

The model is two layers of Qwen3-30B-A3B, both quantized, with the same share of its vocabulary. A step is
eight microbatches of 8,192 tokens and one update by Adam. It has TransformerEngine's modules if that is
installed. With `--experts 16`, it has the experts and the rows of one rank among eight, without the traffic.
The recipes take turns. Their kernels' times follow, which leave out the host's.
"""

import argparse

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE

from benchmarks.measure import gpu_name, print_kernels, race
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


class Contender:
    def __init__(self, config, recipe, tokens):
        torch.manual_seed(0)
        self._others = torch.cuda.memory_allocated()
        chunks = random_model(config, Parallelism())
        apply_recipe(chunks, recipe, quiet=True)
        self._trainer = Trainer(chunks, Optimizer(), config["vocab_size"], temperature=1.0)
        sequences = torch.randint(config["vocab_size"], (8, tokens + 1)).tolist()
        self._batches = [MicroBatch.of([(one[:1], one[1:])]) for one in sequences]
        self.step()
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        self.step()
        self.peak, self.held = (
            torch.cuda.max_memory_allocated() - self._others,
            self._after_forward - resident,
        )

    def step(self):
        assert self._trainer.update(self._batches, self._losses)

    def _losses(self, _, logprobs):
        self._after_forward = torch.cuda.memory_allocated()
        return -logprobs


def compare(tokens=8192, **sizes):
    config = read_model_config("configs/models/qwen3-30b-a3b.json") | SIZES | sizes
    with megatron_ranks(Parallelism(), seed=0):
        Contender(config, RECIPES[0], tokens)  # the first model also pays for the libraries' workspaces
        free_memory()
        contenders = {name: Contender(config, name, tokens) for name in RECIPES}
        ms = race({name: one.step for name, one in contenders.items()}, calls=1, rounds=5)
        for name, one in contenders.items():
            print(
                f"{name}: {ms[name]:.0f} ms, {ms[name] / ms[RECIPES[0]]:.3f}x bf16; "
                f"peak {one.peak / 2**30:.2f} GiB; {one.held / 2**30:.2f} GiB held after a forward pass"
            )
        for name, one in contenders.items():
            print_kernels(name, one.step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--te", action="store_true", help="stop unless TransformerEngine is installed")
    arguments = parser.parse_args()
    if arguments.te and not HAVE_TE:
        parser.error("Megatron cannot import TransformerEngine.")
    print(f"{gpu_name()}, {'with' if HAVE_TE else 'without'} TransformerEngine, {arguments.experts} experts")
    compare(num_experts=arguments.experts)
