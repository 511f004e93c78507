"""What bitwise mode costs in a whole RL step on a GPU, and how fast the built-in sampler is.

The model is three layers of Qwen3-30B-A3B with random weights. A step samples 64 responses of 1,024 tokens.
Medians leave out each run's first step. Exits 1 unless every gap in bitwise mode is 0.
"""

import argparse
import json
import statistics
import sys
import tempfile
import zlib
from pathlib import Path

from benchmarks.measure import gpu_name
from megatron_nvfp4.rl import loop
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.preflight import prepare_run
from megatron_nvfp4.tasks.rewards import register_reward
from megatron_nvfp4.trainer.ranks import free_memory

SETTINGS = [
    "steps=4",
    "reward=arbitrary",
    "sorting.warmup_steps=0",
    "rollout.prompts_per_step=8",
    "rollout.max_new_tokens=1024",
    "optimizer.micro_batch_size=4",
    "tracking.tensorboard=false",
]
TIMES = "step_seconds", "sample_seconds", "train_seconds", "sync_seconds"


@register_reward("arbitrary")
def arbitrary(response, label):
    """Differs between samples, so that every step changes the weights."""
    return zlib.crc32(response.encode()) / 2**32


def run(*settings):
    with tempfile.TemporaryDirectory() as folder:
        config = load_run_config("qwen3-width", [*SETTINGS, *settings])
        loop.train(prepare_run(config, Path(folder)), quiet=True)
        free_memory()
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def compare(*settings):
    """The modes take turns, because a busy host slows a run by more than they differ."""
    steps, equal = {"false": [], "true": []}, True
    for bitwise in ("false", "true", "true", "false"):
        lines = run(f"bitwise={bitwise}", *settings)
        steps[bitwise] += lines[1:]
        speeds = [round(line["response_tokens"] / line["sample_seconds"]) for line in lines]
        print(f"bitwise={bitwise}: tokens/s {speeds}")
        print({name: [line[name] for line in lines] for name in (*TIMES, "logprob_gap", "kl", "grad_norm")})
        equal &= bitwise == "false" or all(line["logprob_gap"] == line["kl"] == 0 for line in lines)
    for name in TIMES:
        ordinary, exact = (statistics.median(line[name] for line in lines) for lines in steps.values())
        print(f"median {name}: {ordinary:.3f} ordinary, {exact:.3f} bitwise, {exact / ordinary:.3f} times")
    return equal


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="as for `train`")
    print(gpu_name())
    sys.exit(not compare(*parser.parse_args().settings))
