"""Runs a compiled loop on as many threads as PyTorch is allowed."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


def split(loop: Callable[..., None], count: int, least: int, *args: object) -> None:
    """Calls `loop(start, stop, *args)` over `count` items, with at least `least` for each thread."""
    threads = min(torch.get_num_threads(), count // least)
    if threads < 2:
        if count:
            loop(0, count, *args)
        return
    edges = [count * thread // threads for thread in range(threads + 1)]
    others = [_pool().submit(loop, edges[i], edges[i + 1], *args) for i in range(1, threads)]
    try:
        loop(0, edges[1], *args)
    finally:
        # The loops hold raw addresses, so none may outlive the caller's tensors.
        for other in others:
            other.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="megatron_nvfp4")


os.register_at_fork(after_in_child=_pool.cache_clear)
