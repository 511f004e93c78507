"""Times updates of a real SGLang server on the trainer's GPU: differences, all packed weights, and BF16.

    python -m benchmarks.serving.updates

The weights are random. Between updates each moves by a small step from a master value that lies anywhere
between its BF16 neighbours. Adam's steps at a learning rate of 1e-6 lie between the two default sizes.
"""

import statistics
import time

import torch

from benchmarks.serving.random_model import lean_model
from benchmarks.serving.server import Server, command_line, model_config, weightless_checkpoint, work_folder
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from megatron_nvfp4.trainer.ranks import free_memory, megatron_ranks

GIB = 2**30


@torch.no_grad()
def take_step(chunks, size):
    """Returns the share of the BF16 values that changed."""
    tensors, changed = {tensor.data_ptr(): tensor for tensor in chunks[0].parameters()}.values(), 0
    for tensor in tensors:
        old = tensor.float()
        spacing = torch.ldexp(torch.ones_like(old), old.frexp().exponent - 8)
        tensor.copy_(old + (torch.rand_like(old) - 0.5) * spacing + size * torch.randn_like(old).sign())
        changed += (tensor != old).sum()
    return int(changed) / sum(tensor.numel() for tensor in tensors)


def report(name, sync, rounds, before=lambda: None):
    """The median of the rounds after the first, which warms up."""
    seconds, results = [], []
    for _ in range(1 + rounds):
        changed = before()
        start = time.perf_counter()
        results.append(sync.update())
        seconds.append(time.perf_counter() - start)
    pauses = [result.paused_seconds for result in results[1:]]
    print(
        f"{name}: {results[-1].bytes_sent / GIB:.3f} GiB in {statistics.median(seconds[1:]):.3f} s (at most "
        f"{max(seconds[1:]):.3f}), paused {statistics.median(pauses):.3f} s (at most {max(pauses):.3f}), "
        f"check {results[-1].checks[0]}" + ("" if changed is None else f"; {changed:.1%} of values changed")
    )


def main():
    parser = command_line(__doc__, layers=48)
    parser.add_argument("--steps", type=float, nargs="+", default=[3e-7, 1e-6])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    config = model_config(arguments)
    flags = ("--load-format", "dummy", "--max-total-tokens", 4096, "--mem-fraction-static", 0.95)
    flags += ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph")  # nothing is sampled
    with work_folder(arguments) as folder, megatron_ranks(Parallelism(), seed=0):
        chunks = lean_model(config)
        for recipe in (arguments.recipe, "bf16"):
            checkpoint, plan = (
                weightless_checkpoint(folder / recipe, config, recipe),
                plan_model(recipe, config),
            )
            with Server(arguments, checkpoint, recipe, *flags) as server:
                engine = SGLangEngine(server.wait().url)
                with WeightSync(chunks, plan, [engine], config, delta=False) as sync:
                    report(f"all weights in {recipe}", sync, 2)
                if recipe != "bf16":
                    with WeightSync(chunks, plan, [engine], config) as sync:
                        for size in arguments.steps:
                            name = f"differences after a step of {size:g}"
                            report(name, sync, arguments.rounds, lambda size=size: take_step(chunks, size))
            del sync
            free_memory()


if __name__ == "__main__":
    main()
