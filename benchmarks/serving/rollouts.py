"""Tokens a second from SGLang with the serving plugin, beside the same server in BF16, on one GPU.

    python -m benchmarks.serving.rollouts
    python -m benchmarks.serving.rollouts --recipe nvfp4-rl-kv4 --against nvfp4-rl

A recipe with a quantized KV cache runs in bitwise mode, and any other with SGLang's own attention.

The weights are random, and the same on both sides. Every sequence has a prompt of its own. For the long
responses, each server runs as many sequences as its KV cache holds to the end. Both caches are smaller by
the memory of the model that supplies the weights, which is printed. That costs BF16 the larger share.
"""

import base64
import random
import time
from unittest import mock

import numpy as np
import torch

from benchmarks.serving.random_model import lean_model
from benchmarks.serving.server import Server, command_line, model_config, weightless_checkpoint, work_folder
from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from megatron_nvfp4.targets.sglang import ROUTES_FLAG
from megatron_nvfp4.trainer.ranks import free_memory, megatron_ranks

PROMPT_TOKENS = 16


def prompts_of(sequences, config, tokens=PROMPT_TOKENS):
    draw = random.Random(0)
    return [draw.sample(range(config["vocab_size"]), tokens) for _ in range(sequences)]


def tokens_a_second(server, prompts, tokens):
    start = time.perf_counter()
    answers = server.generate(prompts, tokens)
    return sum(answer["completion_tokens"] for answer in answers) / (time.perf_counter() - start)


def distinct_experts(server, prompts, config):
    """In the last of 32 decoding steps, for each layer. This also warms the server up."""
    shape = -1, config["num_hidden_layers"], config["num_experts_per_tok"]
    answers = server.generate(prompts, 32, return_routed_experts=True)
    last = np.stack(
        [
            np.frombuffer(base64.b64decode(one["routed_experts"]), np.int32).reshape(shape)[-1]
            for one in answers
        ]
    )
    return [len(np.unique(last[:, layer])) for layer in range(last.shape[1])]


def fill(server, chunks, config, recipe):
    engine = SGLangEngine(server.url, check="none" if recipe == "bf16" else "digest")
    sizes = {"bucket_bytes": 2**27, "staging_bytes": 2**28, "delta": False}
    with (
        # A server without the plugin would first hash all its weights, which takes a minute.
        mock.patch("megatron_nvfp4.engines.sglang.engine.require_same_model"),
        WeightSync(chunks, plan_model(recipe, config), [engine], config, **sizes) as sync,
    ):
        print(f"{recipe}: the weights took {sync.update().paused_seconds:.1f} s")
    free_memory()


def measure(server, config, arguments, name):
    rates = {}
    for sequences in arguments.sequences:
        prompts = prompts_of(sequences, config)
        experts = distinct_experts(server, prompts, config)
        rounds = [tokens_a_second(server, prompts, arguments.tokens) for _ in range(arguments.rounds)]
        rates[f"{sequences} sequences"] = max(rounds)
        print(
            f"{name}, {sequences} sequences: {[round(rate) for rate in rounds]} tokens/s; distinct experts "
            f"in a step: {np.mean(experts):.1f} a layer, at least {min(experts)}"
        )
    if arguments.long_tokens:
        cache = server.settings()["max_total_num_tokens"]
        sequences = cache // (arguments.long_tokens + 2 * PROMPT_TOKENS)
        rate = tokens_a_second(server, prompts_of(sequences, config), arguments.long_tokens)
        rates[f"responses of {arguments.long_tokens} tokens"] = rate
        print(f"{name}, {sequences} long responses in a cache of {cache:,} tokens: {rate:.0f} tokens/s")
    return rates


def main():
    parser = command_line(__doc__, layers=48)
    parser.add_argument("--sequences", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--against", default="bf16", help="a recipe whose KV cache is BF16")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--long-tokens", type=int, default=8192, help="0 leaves the long responses out")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    config, rates = model_config(arguments), {}
    most = max(arguments.sequences)
    flags = ("--load-format", "dummy", "--mem-fraction-static", 0.93, "--max-running-requests", most)
    with work_folder(arguments) as folder, megatron_ranks(Parallelism(), seed=0):
        chunks = lean_model(config, distinct_layers=1)
        print(f"The source of the weights holds {torch.cuda.memory_reserved() / 2**30:.1f} GiB of the GPU.")
        for recipe in (arguments.against, arguments.recipe):
            if bitwise := bool(plan_model(recipe, config).cache_formats):
                apply_recipe(chunks, recipe, backend="reference", quiet=True)  # or the sync would refuse it
            checkpoint = weightless_checkpoint(folder / recipe, config, recipe)
            with Server(
                arguments, checkpoint, recipe, ROUTES_FLAG, *flags, plugin=recipe != "bf16", bitwise=bitwise
            ) as server:
                fill(server.wait(), chunks, config, recipe)
                rates[recipe] = measure(server, config, arguments, recipe)
    for case, rate in rates[arguments.recipe].items():
        print(f"{case}: {rate / rates[arguments.against][case]:.2f} times {arguments.against.upper()}")


if __name__ == "__main__":
    main()
