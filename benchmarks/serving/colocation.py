"""A trainer with an offloaded optimizer takes turns with a real SGLang server, on one GPU.

    python -m benchmarks.serving.colocation

Six layers of Qwen3-30B-A3B do not fit an H100 without those settings. They need about 80 GiB of host memory.
The server gets the share of the GPU that `launch` would give it. The script prints the share of each step
that goes to switching sides, and each phase's memory beside its estimate. The weights are random, so nearly
every response runs to its limit. The exit status says whether the logprob gap stayed 0.
"""

import json
import resource
from contextlib import closing
from unittest.mock import patch

import torch

from benchmarks.long_responses import checksum
from benchmarks.serving.server import Server, command_line, model_config, weightless_checkpoint, work_folder
from megatron_nvfp4.launch.cluster import load_cluster
from megatron_nvfp4.launch.fitting import Fitting
from megatron_nvfp4.models.memory import USABLE_SHARE
from megatron_nvfp4.rl.learner.policies import compiling_kernels
from megatron_nvfp4.rl.loop import Loop
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.preflight import prepare_run
from megatron_nvfp4.sync import WeightSync
from megatron_nvfp4.trainer.ranks import megatron_ranks

GIB = 2**30
TAKING_TURNS = "engine.colocate=true optimizer.offload=true"
COMMON = (
    f"bitwise=true recompute=true engine.kind=sglang reward={checksum.__name__} sorting.warmup_steps=0 "
    "rollout.prompts_per_step=4 optimizer.micro_batch_tokens=8200 optimizer.lr=1e-6"
)


def run_config(arguments, model, more):
    own = [f"model={model}", f"model_overrides.num_hidden_layers={arguments.layers}"]
    own += [f"recipe={arguments.recipe}", f"rollout.max_new_tokens={arguments.tokens}"]
    own += [f"engine.urls=[http://127.0.0.1:{arguments.port}]", f"steps={arguments.steps}"]
    return load_run_config("qwen3-width", [*COMMON.split(), *own, *more.split(), *arguments.set])


def this_gpu():
    """Without one, an H100 stands in for the estimates."""
    settings = ["cluster.gpu=h100", "cluster.gpus_per_node=1"]
    if torch.cuda.is_available():
        settings.append(f"cluster.gpu_memory_gib={torch.cuda.mem_get_info()[1] / GIB}")
    return load_cluster("local", settings)


def in_use():
    """On the whole GPU."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return total - free


def take_steps(run):
    """The steps' metrics, and the most that the GPU and the trainer held at the end of a server's turn."""
    sleep, steps, used, held = WeightSync.sleep, [], [], []

    def measure_and_sleep(sync):
        used.append(in_use())
        held.append(torch.cuda.memory_allocated())
        sleep(sync)

    with closing(Loop(run, quiet=True)) as loop, patch.object(WeightSync, "sleep", measure_and_sleep):
        for _ in range(run.config.steps):
            steps.append(step := loop.step())
            names = "sync", "wait", "train", "switch"
            parts = ", ".join(f"{name} {step[f'{name}_seconds']:.2f}" for name in names)
            print(
                f"Step {step['step']}, {step['response_tokens']:,} tokens in its responses, gap "
                f"{step['logprob_gap']}: {step['step_seconds']:.2f} s ({parts}). Switching took "
                f"{step['switch_seconds'] / step['step_seconds']:.1%}. The trainer's peak so far is "
                f"{step['peak_memory_bytes'] / GIB:.2f} GiB.",
                flush=True,
            )
    return steps, max(used), max(held)


def main():
    parser = command_line(__doc__, layers=6)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=3, help="the first one compiles, and sends every weight")
    parser.add_argument("--set", action="append", default=[], help="a setting for `train`")
    arguments, cluster = parser.parse_args(), this_gpu()
    with work_folder(arguments) as folder:
        (model := folder / "config.json").write_text(json.dumps(model_config(arguments)))
        run = prepare_run(run_config(arguments, model, TAKING_TURNS), folder / "run")
        fitting, ordinary = (
            Fitting(config, cluster, run.shapes, run.plan)
            for config in (run.config, run_config(arguments, model, ""))
        )
        print(f"The GPU has {cluster.memory_gib:.1f} GiB. Without {TAKING_TURNS},")
        print(f"the trainer alone would need {ordinary.trainer()}.")
        export = weightless_checkpoint(folder / "export", model_config(arguments), arguments.recipe)
        flags = "--load-format", "dummy", "--enable-memory-saver"
        flags += "--mem-fraction-static", f"{fitting.share_for_a_server():.2f}"
        with (
            Server(arguments, export, arguments.recipe, *flags, bitwise=True) as server,
            megatron_ranks(run.config.parallel, 0),
        ):
            with compiling_kernels(run.policy):
                server.wait()
            steps, sampling, held = take_steps(run)
            asleep = in_use() - torch.cuda.memory_reserved()
    estimate, peak = fitting.trainer(), torch.cuda.max_memory_allocated()
    for part, measured, estimated in (
        ("The trainer's turn", peak + asleep, estimate.total),
        ("  the trainer's tensors", peak, estimate.allocated),
        ("  the sleeping server, and both contexts", asleep, estimate.sleeping_engine + estimate.transport),
        ("The server's turn", sampling, USABLE_SHARE * cluster.memory_gib * GIB),
        ("  the trainer's tensors", held, estimate.while_servers_sample - estimate.transport),
    ):
        error = f" ({estimated / measured - 1:+.1%})" if measured else ""
        print(f"{part}: {measured / GIB:.2f} GiB, estimated at {estimated / GIB:.2f}{error}.")
    print(f"With its spare blocks, the allocator held {torch.cuda.max_memory_reserved() / GIB:.2f} GiB.")
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"On the host: {on_host / GIB:.1f} GiB, with tensors estimated at {estimate.host / GIB:.1f}.")
    raise SystemExit(any(step["logprob_gap"] for step in steps))


if __name__ == "__main__":
    main()
