"""Times and profiles the steps in which a server decodes all sequences of a batch."""

import gzip
import json
import random
import time
from typing import NamedTuple

import httpx

from benchmarks.measure import print_intervals

_PROFILED_STEPS = 4


class Timing(NamedTuple):
    batch_seconds: float
    step_seconds: float


def prompts_of(sequences, config, tokens):
    draw = random.Random(0)
    return [draw.sample(range(config["vocab_size"]), tokens) for _ in range(sequences)]


def time_batch(server, prompts, tokens):
    """From an empty cache. The steps' time leaves out the prefill, and the first eighth of the responses."""
    server.flush()
    start = time.perf_counter()
    marks = [(time.perf_counter(), count) for count in _while_all_decode(server, prompts, tokens)]
    seconds = time.perf_counter() - start
    if len(marks) < 2:
        raise SystemExit(f"The server did not decode {len(prompts)} sequences at once for long enough.")
    (began, first), (ended, last) = marks[0], marks[-1]
    return Timing(seconds, (ended - began) / (last - first))


def print_step_kernels(title, server, prompts):
    """Profiling slows a server for good, so time it first. Prompts in its prefix cache are not read again."""
    folder, began = server.log.with_name(f"trace-{time.monotonic_ns()}"), False
    request = {"output_dir": str(folder), "num_steps": _PROFILED_STEPS, "activities": ["GPU"]}
    request["with_stack"] = False
    try:
        for _ in _while_all_decode(server, prompts, 160):
            began = began or server.post("start_profile", request).raise_for_status()
    except httpx.HTTPError as error:  # the timings that follow still count
        print(f"{title}: profiling failed with {error!r}")
    traces = [json.loads(gzip.decompress(path.read_bytes())) for path in folder.glob("*.json.gz")]
    events = [one for trace in traces for one in trace["traceEvents"] if one.get("cat") == "kernel"]
    kernels = [(one["name"], one["ts"], one["ts"] + one["dur"]) for one in events]
    if kernels:
        print_intervals(title, kernels, _PROFILED_STEPS, most=24)
    else:
        print(f"{title}: SGLang's profiler recorded no kernel.")


def _while_all_decode(server, prompts, tokens):
    """The first sequence's length, at its reports after all have begun and before another has ended."""
    begun, ended = set(), False
    for index, count in server.stream(prompts, tokens, every=max(tokens // 8, 1)):
        begun.add(index)
        if index == 0 and count > 1 and len(begun) == len(prompts) and not ended:
            yield count
        ended = ended or count == tokens
