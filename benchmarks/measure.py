"""Timing and reporting for the kernel benchmarks."""

import json
import statistics
import sys
from collections import Counter
from pathlib import Path

import torch

from megatron_nvfp4.numerics import NVFP4

# The formats of the `nvfp4-rl` recipe.
WEIGHTS = NVFP4(four_over_six="mse", e4m3_max=256)
TOKENS = NVFP4(scaling="per_token", four_over_six="mse", e4m3_max=256)


def race(contenders, calls=10, rounds=7):
    """Median milliseconds a call on the GPU. They take turns, so that all meet the same clocks and heat."""
    times = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, call in contenders.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            call()
            start.record()
            for _ in range(calls):
                call()
            stop.record()
            stop.synchronize()
            times[name].append(start.elapsed_time(stop) / calls)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def print_kernels(title, call, passes=1):
    """Microseconds in each kernel, for one of the `passes` that `call` makes."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [one for one in profile.events() if one.device_type == torch.profiler.DeviceType.CUDA]
    print_intervals(title, [(one.name, one.time_range.start, one.time_range.end) for one in events], passes)


def print_intervals(title, kernels, passes, most=16):
    """`kernels` are names, each with the microseconds at which it started and ended."""
    times, launches, previous = Counter(), Counter(), 0
    for name, start, end in sorted(kernels, key=lambda kernel: kernel[2]):
        # A kernel that starts early only waits until the one before it has ended.
        times[name] += end - max(start, previous)
        launches[name] += 1
        previous = end
    print(f"{title}: {times.total() / passes:.1f} us in {launches.total() / passes:g} kernels")
    for name, time in times.most_common(most):
        print(f"{time / passes:12.1f} us {launches[name] / passes:7g} x {name[:90]}", flush=True)


def gpu_name():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    import triton

    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


class Report:
    """Prints each comparison, and keeps it in a JSON file for `benchmarks.plot` if one is named."""

    def __init__(self, machine, path: Path | None):
        self.machine, self.path, self.lines = machine, path, []
        print(machine)

    def add(self, group, work, ms, against, against_ms):
        self.lines.append(
            {"group": group, "work": work, "ms": ms, "against": against, "against_ms": against_ms}
        )
        print(
            f"{group}, {work}: {ms:.4f} ms; {against} {against_ms:.4f} ms; "
            f"{against_ms / ms:.3f}x the speed, {ms / against_ms:.3f}x the time",
            flush=True,
        )
        if self.path:
            self.path.write_text(json.dumps({"machine": self.machine, "lines": self.lines}, indent=1))
