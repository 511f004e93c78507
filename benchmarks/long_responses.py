"""RL steps with long responses at Qwen3-30B-A3B's width, on one GPU: python -m benchmarks.long_responses

For each run it prints the peak memory beside the estimate. For 8k and 32k tokens it then compares the chunked
logprobs with whole logits. The weights are random, so nearly every response runs to its limit.
Arguments such as 32768 choose the runs with responses of that length.
"""

import argparse
import tempfile
import zlib
from contextlib import closing
from pathlib import Path

import torch
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

from benchmarks.measure import gpu_name
from megatron_nvfp4.models.memory import MemoryModel
from megatron_nvfp4.rl import register_reward
from megatron_nvfp4.rl.loop import Loop
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.preflight import prepare_run
from megatron_nvfp4.rl.setup.workload import workload_of
from megatron_nvfp4.trainer.head import Head
from megatron_nvfp4.trainer.ranks import current_device, free_memory, megatron_ranks
from megatron_nvfp4.trainer.sites import language_models

BASE = "qwen3-width"
COMMON = (
    "bitwise=false sorting.warmup_steps=0 reward=checksum rollout.prompts_per_step=1 "
    "optimizer.updates_per_step=2"
)
# Layers, tokens of a response, samples, and further settings.
RUNS = [
    (2, 1024, 64, "steps=1 optimizer.name=sgd optimizer.micro_batch_tokens=33000"),
    (3, 8192, 4, "steps=2 recompute=true optimizer.micro_batch_tokens=8200"),
    (2, 32768, 2, "steps=1 recompute=true optimizer.micro_batch_tokens=32800"),
]
LENGTHS, PIECE = (8192, 32768), 8192
SHOWN = ("response_tokens", "truncated_share", "grad_norm", "logprob_gap", "sample_seconds", "train_seconds")


@register_reward("checksum")
def checksum(response, label):
    """Differs between responses, so that there is a gradient."""
    return zlib.crc32(response.encode()) / 2**32


def measure_run(layers, tokens, samples, settings, with_head):
    sizes = f"model_overrides.num_hidden_layers={layers} rollout.max_new_tokens={tokens}"
    config = load_run_config(
        BASE, f"{COMMON} {sizes} rollout.samples_per_prompt={samples} {settings}".split()
    )
    print(f"\n{layers} layers, {samples} responses of {tokens} tokens, {settings}", flush=True)
    with tempfile.TemporaryDirectory() as folder, megatron_ranks(config.parallel, 0):
        run = prepare_run(config, Path(folder))
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with closing(Loop(run, quiet=True)) as loop:
            for _ in range(config.steps):
                metrics = loop.step()
                print({name: metrics[name] for name in SHOWN}, flush=True)
            peak, resting = torch.cuda.max_memory_allocated() - held, torch.cuda.memory_allocated() - held
            estimate = MemoryModel(run.plan, run.shapes).trainer(workload_of(config, layers, 1))
            print(f"Peak {peak / 2**30:.1f} GiB, {resting / 2**30:.1f} at rest. Estimate {estimate}")
            print(f"Estimate over peak: {estimate.total / max(peak, 1):.3f}", flush=True)
            for length in LENGTHS if with_head else ():
                compare_heads(language_models(loop.trainer.chunks)[0], run.architecture.vocab_size, length)


def compare_heads(model, words, length):
    """Whole logits go 8k tokens at a time, since 32k of them do not fit beside the model."""
    weight, device = model.output_layer.weight, current_device()
    hidden = torch.randn(length, 1, weight.shape[1], device=device).mul(3).bfloat16().requires_grad_()
    targets, advantages = torch.randint(words, [length], device=device), torch.rand(length, device=device)

    def chunked():
        everywhere = torch.ones(1, length, dtype=torch.bool, device=device)
        return Head(model, words, 1.0).logprobs(hidden, everywhere, targets)[0] @ advantages

    def whole(start):
        part = slice(start, start + PIECE)
        logits = model.output_layer(hidden[part])[0][:, 0].float()
        return -vocab_parallel_cross_entropy(logits, targets[part]) @ advantages[part]

    def measured(forward, *arguments):
        torch.cuda.reset_peak_memory_stats()
        held, loss = torch.cuda.memory_allocated(), forward(*arguments)
        gradients = torch.autograd.grad(loss, [hidden, weight])
        return (torch.cuda.max_memory_allocated() - held) / 1e9, [loss.detach(), *gradients]

    ours, found = measured(chunked)
    expected = [torch.zeros_like(one, dtype=torch.float32) for one in found]
    for start in range(0, length, PIECE):
        theirs, parts = measured(whole, start)
        for total, part in zip(expected, parts, strict=True):
            total += part
    errors = [
        ((one - other).norm() / other.norm()).item() for one, other in zip(found, expected, strict=True)
    ]
    print(
        f"{length} tokens: chunks take {ours:.2f} GB with both gradients; whole logits {theirs:.2f} GB for "
        f"each {PIECE}. Relative differences: loss {errors[0]:.1e}, hidden states' gradient {errors[1]:.1e}, "
        f"weight's gradient {errors[2]:.1e}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = [run[1] for run in RUNS]
    parser.add_argument("lengths", type=int, nargs="*", choices=known, help="only these runs")
    parser.add_argument("--set", action="append", default=[], help="a setting for `train`")
    arguments = parser.parse_args()
    print(gpu_name())
    for number, (layers, tokens, samples, settings) in enumerate(RUNS):
        if tokens in (arguments.lengths or known):
            measure_run(layers, tokens, samples, " ".join([settings, *arguments.set]), with_head=number == 0)
            free_memory()


if __name__ == "__main__":
    main()
