"""Tokens a second from SGLang with the serving plugin, beside other servers, on one GPU.

    python -m benchmarks.serving.rollouts
    python -m benchmarks.serving.rollouts --recipe nvfp4-rl-kv4 --against nvfp4-rl fp8 --midpoint

A recipe with a quantized KV cache runs in bitwise mode, and any other with SGLang's own attention. `bf16` and
`fp8` have no plugin. `fp8` is SGLang's block FP8 in every linear of the layers, with its FP8 KV cache.

Each server in turn has the whole GPU, and the same random weights. Every sequence has a prompt of its own.
For the long responses, each server runs as many sequences as its KV cache holds to the end. `--midpoint`
gives those sequences prompts of half that length, and times their decoding alone.
"""

import base64
import shlex
import sys
import time

import httpx
import numpy as np
import torch

from benchmarks.serving import random_weights
from benchmarks.serving.decoding import print_step_kernels, prompts_of, time_batch
from benchmarks.serving.server import Server, command_line, model_config, weightless_checkpoint, work_folder
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.planning import cache_bytes, footprint
from megatron_nvfp4.targets.sglang import ROUTES_FLAG

FP8, PROMPT_TOKENS, MEMORY_SHARE = "fp8", 16, 0.93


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


def long_responses_in(cache_tokens, arguments):
    return cache_tokens // (arguments.long_tokens + 2 * PROMPT_TOKENS)


def graph_sizes(arguments, plan, shapes):
    """For a full cache, those of SGLang's sizes that lie near its sequences, which are not yet known."""
    if not (arguments.long_tokens and torch.cuda.is_available()):
        return sorted({*arguments.sequences, arguments.most_sequences})
    saved = sum(linear.weights for linear in random_weights.fp8_linears(shapes))
    room = MEMORY_SHARE * torch.cuda.get_device_properties(0).total_memory
    room -= footprint(plan, shapes).packed_bytes - saved
    most = long_responses_in(int(room) * (2 if saved else 1) // cache_bytes(plan, shapes), arguments)
    near = range(max(most * 7 // 64, 1) * 8, most + 8, 8)
    return sorted({*arguments.sequences, *(min(size, arguments.most_sequences) for size in near)})


def start(arguments, folder, config, name):
    recipe, flags = name, [*random_weights.FLAGS, "--mem-fraction-static", MEMORY_SHARE]
    if name == FP8:
        recipe, config = "bf16", random_weights.in_fp8(config, arguments.fp8_experts_only)
        flags += ["--kv-cache-dtype", "fp8_e4m3", *shlex.split(arguments.fp8_flags)]
    plan = plan_model(recipe, shapes := describe_model(config))
    sizes = graph_sizes(arguments, plan, shapes)
    flags += ["--max-running-requests", arguments.most_sequences, "--cuda-graph-bs-decode", *sizes]
    flags += [ROUTES_FLAG] * bool(arguments.sequences)
    checkpoint, bitwise = weightless_checkpoint(folder, config, recipe), bool(plan.cache_formats)
    return Server(arguments, checkpoint, recipe, *flags, plugin=recipe != "bf16", bitwise=bitwise), sizes


def measure(server, graphs, config, arguments, name):
    """Each case, with its tokens a second."""
    for sequences in arguments.sequences:
        prompts = prompts_of(sequences, config, PROMPT_TOKENS)
        experts = distinct_experts(server, prompts, config)
        rounds = [tokens_a_second(server, prompts, arguments.tokens) for _ in range(arguments.rounds)]
        print(
            f"{name}, {sequences} sequences: {[round(rate) for rate in rounds]} tokens/s; distinct experts "
            f"in a step: {np.mean(experts):.1f} a layer, at least {min(experts)}"
        )
        yield f"{sequences} sequences", max(rounds)
    if not arguments.long_tokens:
        return
    cache, case = server.settings()["max_total_num_tokens"], f"responses of {arguments.long_tokens} tokens"
    if (sequences := long_responses_in(cache, arguments)) > arguments.most_sequences:
        raise SystemExit(f"The cache of {name} holds {sequences} long responses. Raise --most-sequences.")
    # SGLang's own sizes pad a batch by less than 8 too.
    if torch.cuda.is_available() and not any(0 <= size - sequences < 8 for size in graphs):
        raise SystemExit(f"{name} has no CUDA graph near its {sequences} responses. Add that to --sequences.")
    server.generate(prompts_of(sequences, config, PROMPT_TOKENS), 2)
    if arguments.midpoint:
        prompts = prompts_of(
            sequences, config, PROMPT_TOKENS + (arguments.long_tokens - arguments.tokens) // 2
        )
        seconds = time_batch(server, prompts, arguments.tokens)
        print(
            f"{name}: {seconds.step_seconds * 1e3:.2f} ms a step, {seconds.batch_seconds:.1f} s with prompts"
        )
        case, rate = f"the middle of {case}", sequences / seconds.step_seconds
    else:
        rate = tokens_a_second(server, prompts_of(sequences, config, PROMPT_TOKENS), arguments.long_tokens)
    print(f"{name}, {sequences} long responses in a cache of {cache:,} tokens: {rate:.0f} tokens/s")
    yield case, rate
    if arguments.profile:
        print_step_kernels(f"{name}, a step of {sequences} sequences", server, prompts)


def main():
    parser = command_line(__doc__, layers=48)
    parser.add_argument("--sequences", type=int, nargs="*", default=[8, 64, 256])
    parser.add_argument("--most-sequences", type=int, default=256, help="that a server runs at once")
    parser.add_argument("--against", nargs="*", default=["bf16"], help=f"recipes, or {FP8}")
    parser.add_argument("--fp8-flags", default="", help="more flags for that server alone")
    parser.add_argument(
        "--fp8-experts-only", action="store_true", help="keep its attention's linears in BF16"
    )
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--long-tokens", type=int, default=8192, help="0 leaves the long responses out")
    parser.add_argument("--midpoint", action="store_true", help="time only --tokens in their middle")
    parser.add_argument("--profile", action="store_true", help="print the kernels of a step there")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if max(arguments.sequences, default=0) > arguments.most_sequences:
        parser.error("Raise --most-sequences to the largest of --sequences.")
    if arguments.profile and not arguments.midpoint:
        parser.error("--profile needs --midpoint.")
    config, ours, failed = model_config(arguments), {}, False
    with work_folder(arguments) as folder:
        for index, name in enumerate((arguments.recipe, *arguments.against)):
            try:
                server, graphs = start(arguments, folder / f"server-{index}", config, name)
                with server:
                    random_weights.fill(server.wait())
                    for case, rate in measure(server, graphs, config, arguments, name):
                        if not index:
                            ours[case] = rate
                        elif case in ours:
                            print(f"{case}: {ours[case] / rate:.2f} times {name.upper()}", flush=True)
            except (SystemExit, httpx.HTTPError) as error:  # the other servers' figures still count
                print(f"{name} failed: {error}", file=sys.stderr)
                failed = True
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
