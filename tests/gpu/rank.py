"""What torchrun starts: takes this rank's place, runs a command, and notes the memory of its phases."""

import json
import os
import signal
import sys
import time
from functools import wraps
from pathlib import Path
from string import ascii_letters


def measured(function, name, peaks):
    """Notes the most memory that is allocated during any call, and the most that a call adds."""
    import torch

    @wraps(function)
    def measuring(*args, **options):
        peaks["whole run"] = max(peaks.get("whole run", 0), torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = function(*args, **options)
        peak, held = torch.cuda.max_memory_allocated(), max(before, torch.cuda.memory_allocated())
        for key, size in ((name, peak), (f"{name} adds", peak - held), ("whole run", peak)):
            peaks[key] = max(peaks.get(key, 0), size)
        return result

    return measuring


def running_out_of_memory(backward, records):
    """In the second step, while the other ranks go on into their collectives."""
    import torch

    def strike(trainer, *args):
        if trainer.updates_begun:
            (records / "struck").write_text(str(time.time()))
            torch.empty(2**50, dtype=torch.uint8, device=trainer.gradients[0].device)
        return backward(trainer, *args)

    return strike


def dying(function, saved, step):
    """Without a word, once the file `saved` names that step."""

    def strike(*args, **options):
        if saved.exists() and int(saved.read_text()) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **options)

    return strike


def main(places, records, *arguments):
    rank, records = os.environ["RANK"], Path(records)
    os.environ.update(json.loads(places)[int(rank)], LOCAL_RANK="0")

    from megatron_nvfp4.trainer.notices import silence_upstream_notices

    silence_upstream_notices()
    import torch
    from megatron.core.extensions.transformer_engine import HAVE_TE

    from megatron_nvfp4 import cli
    from megatron_nvfp4.rl import checkpointing, register_reward
    from megatron_nvfp4.rl.learner import grpo
    from megatron_nvfp4.rl.learner.optimizer import Trainer
    from megatron_nvfp4.sync import WeightSync

    # It differs between the samples of a random model, so that the weights change.
    register_reward("letters")(lambda response, label: sum(char in ascii_letters for char in response) / 8)
    peaks = {}
    phases = (
        (checkpointing, "save_state"),
        (checkpointing, "load_state"),
        (WeightSync, "update"),
        (grpo, "learn"),
    )
    for owner, name in phases if torch.cuda.is_available() else ():
        setattr(owner, name, measured(getattr(owner, name), name, peaks))
    wake = WeightSync.wake

    def noting_wake(sync):
        peaks["while servers sample"] = max(
            peaks.get("while servers sample", 0), torch.cuda.memory_allocated()
        )
        peaks["reserved meanwhile"] = max(peaks.get("reserved meanwhile", 0), torch.cuda.memory_reserved())
        wake(sync)

    WeightSync.wake = noting_wake
    if os.environ.get("RANK_OUT_OF_MEMORY") == rank:
        Trainer.backward = running_out_of_memory(Trainer.backward, records)
    if death := os.environ.get("RANK_KILLED"):
        from tests.support.victim import PLACES

        place, saved, step = json.loads(death)
        setattr(*PLACES[place], dying(getattr(*PLACES[place]), Path(saved), step))
    try:
        cli.main(arguments)
    finally:
        (records / f"rank-{rank}.json").write_text(json.dumps({"te": HAVE_TE, "peaks": peaks}))


if __name__ == "__main__":
    main(*sys.argv[1:])
