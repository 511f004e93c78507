"""What bitwise mode costs SGLang: the time of a batch with the serving plugin, with and without the mode.

    python -m benchmarks.serving.bitwise_cost

The two servers run in turn, with the same random weights. A prompt of 4,096 tokens stands for the middle of a
response of 8,192. A batch's time includes reading the prompts, and a decoding step's is given too.

An H100 cannot cache 256 such prompts. So beyond `--prompt-tokens` in all, sequences share their prompts, as
the samples of an RL group do. Both servers then read and store a prompt once, and attend to it for each of
its sequences.
"""

from itertools import cycle, islice

from benchmarks.serving import random_weights
from benchmarks.serving.decoding import print_step_kernels, prompts_of, time_batch
from benchmarks.serving.server import Server, command_line, model_config, weightless_checkpoint, work_folder

CASES = [(sequences, context) for context in (16, 4096) for sequences in (1, 8, 32, 64, 256)]


def case_of(text):
    sequences, context = map(int, text.split("x"))
    return sequences, context


def batch_of(case, config, prompt_tokens):
    """The distinct prompts come first, so that their copies find them in the prefix cache."""
    sequences, context = case
    distinct = prompts_of(min(sequences, max(prompt_tokens // context, 1)), config, context)
    return list(islice(cycle(distinct), sequences))


def warm_up(server, cases, config):
    """Compiles every kernel. Which prompts share a prefill is chance, and its size chooses the tilings."""
    for power in range(max(context for _, context in cases).bit_length()):
        for length in (2**power, 3 * 2**power // 2 + 1):
            server.generate(prompts_of(1, config, length), 1)
    for case in cases:
        server.generate(batch_of(case, config, 8192), 2)


def start(mode, arguments, folder):
    sizes = sorted({sequences for sequences, _ in (*arguments.cases, *arguments.profile)})
    flags = *random_weights.FLAGS, "--mem-fraction-static", 0.93
    flags += "--max-running-requests", sizes[-1], "--cuda-graph-bs-decode", *sizes
    checkpoint = weightless_checkpoint(folder / mode, model_config(arguments), arguments.recipe)
    return Server(arguments, checkpoint, arguments.recipe, *flags, bitwise=mode == "bitwise")


def main():
    parser = command_line(__doc__, layers=48)
    parser.add_argument("--cases", type=case_of, nargs="+", default=CASES, help="sequences x prompt tokens")
    parser.add_argument("--profile", type=case_of, nargs="+", default=[], help="cases whose kernels to print")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=32 * 4096, help="of a batch's distinct prompts")
    arguments = parser.parse_args()
    config, ordinary = model_config(arguments), {}
    cases = *arguments.cases, *arguments.profile
    batches = {case: batch_of(case, config, arguments.prompt_tokens) for case in cases}
    with work_folder(arguments) as folder:
        for mode in ("ordinary", "bitwise"):
            with start(mode, arguments, folder) as server:
                warm_up(random_weights.fill(server.wait()), batches, config)
                for case in arguments.cases:
                    taken = time_batch(server, batches[case], arguments.tokens)
                    base = ordinary.setdefault(case, taken)
                    print(
                        f"{mode}, {case[0]} prompts of {case[1]}: {taken.batch_seconds:.2f} s, "
                        f"{taken.batch_seconds / base.batch_seconds:.2f}x; a step "
                        f"{taken.step_seconds * 1e3:.2f} ms, {taken.step_seconds / base.step_seconds:.2f}x",
                        flush=True,
                    )
                for case in arguments.profile:
                    print_step_kernels(f"{mode}, a step of {case[0]} x {case[1]}", server, batches[case])


if __name__ == "__main__":
    main()
