"""What bitwise mode costs SGLang: the time of a batch with the serving plugin, with and without the mode.

    python -m benchmarks.serving.bitwise_cost

The weights are random. A prompt of 4,096 tokens stands for the middle of a response of 8,192. A request for
one token comes first. It shows how long the prompts take, along with any compiling that is left.
"""

import time

from benchmarks.serving.random_model import lean_model
from benchmarks.serving.rollouts import fill, prompts_of
from benchmarks.serving.server import Server, command_line, model_config, weightless_checkpoint, work_folder
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.trainer.ranks import megatron_ranks


def seconds(server, prompts, tokens):
    start = time.perf_counter()
    server.generate(prompts, tokens)
    return time.perf_counter() - start


def main():
    parser = command_line(__doc__, layers=48)
    parser.add_argument("--sequences", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--contexts", type=int, nargs="+", default=[16, 4096], help="tokens in a prompt")
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    config, recipe, times = model_config(arguments), arguments.recipe, {}
    cases = [(sequences, context) for context in arguments.contexts for sequences in arguments.sequences]
    most = max(arguments.sequences)
    cache = most * (max(arguments.contexts) + 2 * arguments.tokens)
    flags = ("--load-format", "dummy", "--mem-fraction-static", 0.9, "--max-running-requests", most)
    flags += ("--max-total-tokens", cache)
    with work_folder(arguments) as folder, megatron_ranks(Parallelism(), seed=0):
        chunks = lean_model(config, distinct_layers=1)
        for mode in ("ordinary", "bitwise"):
            checkpoint = weightless_checkpoint(folder / mode, config, recipe)
            with Server(arguments, checkpoint, recipe, *flags, bitwise=mode == "bitwise") as server:
                fill(server.wait(), chunks, config, recipe)
                for sequences, context in cases:
                    prompts = prompts_of(sequences, config, context)
                    server.generate(prompts[:8], 2)  # compiles the prefill's kernels
                    first, whole = (seconds(server, prompts, count) for count in (1, 1 + arguments.tokens))
                    ordinary = times.setdefault((sequences, context), whole)
                    print(
                        f"{mode}, {sequences} prompts of {context} tokens: {whole:.2f} s, "
                        f"{whole / ordinary:.2f} times the ordinary time; one token alone {first:.2f} s"
                    )


if __name__ == "__main__":
    main()
