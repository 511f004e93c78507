"""What bitwise mode costs SGLang: the time of a batch with the serving plugin, with and without the mode.

    python -m benchmarks.serving.bitwise_cost

The weights are random. A prompt of 4,096 tokens stands for the middle of a response of 8,192. The times
include reading the prompts.
"""

import time
from argparse import Namespace
from contextlib import ExitStack

from benchmarks.serving.random_model import lean_model
from benchmarks.serving.rollouts import prompts_of
from benchmarks.serving.server import Server, command_line, model_config, weightless_checkpoint, work_folder
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from megatron_nvfp4.trainer.ranks import free_memory, megatron_ranks

MODES = ("ordinary", "bitwise")
CASES = ["1x16", "8x16", "32x16", "64x16", "256x16", "1x4096", "8x4096", "32x4096"]


def seconds(server, prompts, tokens):
    start = time.perf_counter()
    server.generate(prompts, tokens)
    return time.perf_counter() - start


def fill(server, chunks, config, recipe):
    engine = SGLangEngine(server.url, check="digest")
    sizes = {"bucket_bytes": 2**27, "staging_bytes": 2**28, "delta": False}
    with WeightSync(chunks, plan_model(recipe, config), [engine], config, **sizes) as sync:
        print(f"{recipe}: the weights took {sync.update().paused_seconds:.1f} s")
    free_memory()


def start(mode, arguments, folder, cases):
    cache = max(sequences * (context + arguments.tokens + 32) for sequences, context in cases)
    flags = ("--load-format", "dummy", "--mem-fraction-static", 0.95, "--max-total-tokens", cache)
    flags += ("--max-running-requests", max(sequences for sequences, _ in cases))
    checkpoint = weightless_checkpoint(folder / mode, model_config(arguments), arguments.recipe)
    own = Namespace(**vars(arguments) | {"port": arguments.port + MODES.index(mode)})
    return Server(own, checkpoint, arguments.recipe, *flags, bitwise=mode == "bitwise")


def main():
    parser = command_line(__doc__, layers=48)
    parser.add_argument("--cases", nargs="+", default=CASES, help="sequences x tokens in a prompt")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--together", action="store_true", help="run both servers at once, in 90 GB")
    arguments = parser.parse_args()
    config, times = model_config(arguments), {}
    cases = [tuple(map(int, case.split("x"))) for case in arguments.cases]
    prompts = {(sequences, context): prompts_of(sequences, config, context) for sequences, context in cases}
    with work_folder(arguments) as folder, megatron_ranks(Parallelism(), seed=0):
        for modes in [MODES] if arguments.together else [[mode] for mode in MODES]:
            with ExitStack() as stack:
                servers = {mode: stack.enter_context(start(mode, arguments, folder, cases)) for mode in modes}
                chunks = lean_model(config, distinct_layers=1)
                for server in servers.values():
                    fill(server.wait(), chunks, config, arguments.recipe)
                    for (_, context), batch in prompts.items():  # compiles every kernel
                        server.generate(batch[: max(1, 16384 // context)], 2)
                del chunks
                for case, batch in prompts.items():
                    for mode, server in servers.items():
                        taken = seconds(server, batch, arguments.tokens)
                        ratio = taken / times.setdefault(case, taken)
                        print(f"{mode}, {case[0]} prompts of {case[1]}: {taken:.2f} s, {ratio:.2f}x")


if __name__ == "__main__":
    main()
