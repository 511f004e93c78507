"""Tokens a second from SGLang with the serving plugin, beside other servers, on one GPU.

    python -m benchmarks.serving.rollouts
    python -m benchmarks.serving.rollouts --recipe nvfp4-rl-kv4 --against nvfp4-rl fp8 --midpoint

A recipe with a quantized KV cache runs in bitwise mode, and any other with SGLang's own attention. `bf16` and
`fp8` have no plugin. `fp8` is SGLang's block FP8 in every linear of the layers, with its FP8 KV cache.

Each server in turn has the whole GPU, and loads a checkpoint of the same random weights. The folder needs
room for one checkpoint, which is 61 GB in BF16. Every sequence has a prompt of its own. For the long
responses, each server runs as many sequences as its KV cache holds to the end.
"""

import base64
import random
import shlex
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from benchmarks.serving.random_checkpoint import FP8, write_checkpoint
from benchmarks.serving.server import Server, command_line, model_config, work_folder
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.targets.sglang import ROUTES_FLAG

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


def midpoint_rate(server, prompts, tokens):
    """Of decoding alone. The requests fill the prefix cache, warm up, time all but decoding, and decode."""
    seconds = []
    for index, count in enumerate((1, 1, 1, 1 + tokens)):
        start = time.perf_counter()
        server.generate(prompts, count, flush=index == 0)
        seconds.append(time.perf_counter() - start)
    return len(prompts) * tokens / (seconds[3] - seconds[2])


def start(arguments, checkpoint, config, name):
    # In a process of its own, whose memory on the GPU ends with it.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(write_checkpoint, checkpoint, config, name).result()
    most, recipe = arguments.most_sequences, "bf16" if name == FP8 else name
    flags = [ROUTES_FLAG, "--mem-fraction-static", 0.93, "--max-running-requests", most]
    flags += ["--cuda-graph-max-bs-decode", most]
    if name == FP8:
        flags += ["--kv-cache-dtype", "fp8_e4m3", *shlex.split(arguments.fp8_flags)]
    bitwise = bool(plan_model(recipe, config).cache_formats)
    return Server(arguments, checkpoint, recipe, *flags, plugin=recipe != "bf16", bitwise=bitwise)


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
        if sequences > arguments.most_sequences:
            raise SystemExit(f"The cache of {name} holds {sequences} long responses. Raise --most-sequences.")
        case = f"responses of {arguments.long_tokens} tokens"
        if arguments.midpoint:
            context = PROMPT_TOKENS + (arguments.long_tokens - arguments.tokens) // 2
            rate = midpoint_rate(server, prompts_of(sequences, config, context), arguments.tokens)
            rates[f"the middle of {case}"] = rate
        else:
            rates[case] = rate = tokens_a_second(server, prompts_of(sequences, config), arguments.long_tokens)
        print(f"{name}, {sequences} long responses in a cache of {cache:,} tokens: {rate:.0f} tokens/s")
    return rates


def main():
    parser = command_line(__doc__, layers=48)
    parser.add_argument("--sequences", type=int, nargs="*", default=[8, 64, 256])
    parser.add_argument("--most-sequences", type=int, default=256, help="that a server runs at once")
    parser.add_argument("--against", nargs="+", default=["bf16"], help=f"recipes, or {FP8}")
    parser.add_argument("--fp8-flags", default="", help="more flags for that server alone")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--long-tokens", type=int, default=8192, help="0 leaves the long responses out")
    parser.add_argument("--midpoint", action="store_true", help="time only --tokens in their middle")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if max(arguments.sequences, default=0) > arguments.most_sequences:
        parser.error("Raise --most-sequences to the largest of --sequences.")
    config, rates = model_config(arguments), {}
    with work_folder(arguments) as folder:
        for index, name in enumerate((arguments.recipe, *arguments.against)):
            with start(arguments, checkpoint := folder / f"server-{index}", config, name) as server:
                rates[name] = measure(server.wait(), config, arguments, name)
            shutil.rmtree(checkpoint)
            for case, rate in rates[name].items() if index else ():
                print(f"{case}: {rates[arguments.recipe][case] / rate:.2f} times {name.upper()}", flush=True)


if __name__ == "__main__":
    main()
