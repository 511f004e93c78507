"""How long a first RL step spends compiling kernels when every cache is empty.

A fresh process builds three layers of Qwen3-30B-A3B and takes one short step. A second one repeats that with
the caches that the first has filled. The difference between their times is the cost of compiling.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR"


def first_step(settings):
    """Seconds to build the run and take the step, without the imports."""
    from benchmarks import rl_step

    start = time.perf_counter()
    rl_step.run("steps=1", "rollout.max_new_tokens=8", "bitwise=false", *settings)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="as for `train`")
    settings = parser.parse_args().settings
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        os.environ.update({name: f"{folder}/{name}" for name in CACHES})
        cold, warm = fresh.map(first_step, [settings] * 2)
    print(
        f"Empty caches: {cold:.1f} s, {cold / warm:.1f} times the {warm:.1f} s with filled ones. "
        f"Compiling took {cold - warm:.1f} s on {len(os.sched_getaffinity(0))} cores."
    )


if __name__ == "__main__":
    main()
