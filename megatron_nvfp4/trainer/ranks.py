"""This process's part in a Megatron job: joining it, and work that all ranks must finish or fail together."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.trainer.cpu import megatron_on_cpu


def current_device() -> torch.device:
    return torch.device(torch.cuda.current_device() if torch.cuda.is_available() else "cpu")


def free_memory() -> None:
    """Of models that are no longer in use, before the next is built."""
    gc.collect()  # DDP's hooks form cycles, which hold a model's gradients and optimizer
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


@contextmanager
def process_group(timeout_minutes: float = 30) -> Iterator[None]:
    """Joins torchrun's ranks, or makes a world of one that opens no port."""
    if dist.is_initialized():
        yield
        return
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        backend = "cpu:gloo,cuda:nccl"
    timeout = timedelta(minutes=timeout_minutes)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def megatron_ranks(parallel: Parallelism, seed: int) -> Iterator[None]:
    """Sets up Megatron's process groups and random state for one layout."""
    with megatron_on_cpu(), process_group():
        from megatron.core import parallel_state, tensor_parallel

        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tensor,
            pipeline_model_parallel_size=parallel.pipeline,
            virtual_pipeline_model_parallel_size=parallel.virtual_stages,
            context_parallel_size=parallel.context,
            expert_model_parallel_size=parallel.expert,
            expert_tensor_parallel_size=parallel.expert_tensor,
        )
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        try:
            yield
        finally:
            parallel_state.destroy_model_parallel()


def gather_from_all[T](local: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """`local` from every rank of the group, in rank order. All of them must call this together."""
    if dist.get_world_size(group) == 1:
        return [local]
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, local, group=group)
    return gathered


class RollCall:
    """Asks all ranks a question after a failure, when some may be dead or waiting in another collective."""

    def __init__(self, seconds: float = 30) -> None:
        alone = dist.get_world_size() == 1
        self._group = None if alone else dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))

    def all_agree(self, answer: bool) -> bool:
        try:
            return all(gather_from_all(answer, self._group))
        except RuntimeError:
            return False


def on_every_rank[T](action: Callable[[], T]) -> list[T]:
    """Each rank's result, in rank order."""
    try:
        outcome: T | InputError | RunError = action()
    except (InputError, RunError) as error:
        outcome = error
    results = []
    for gathered in gather_from_all(outcome):
        if isinstance(gathered, InputError | RunError):
            raise gathered
        results.append(gathered)
    return results


def on_first_rank(action: Callable[[], object]) -> None:
    """Every rank waits for the action, and fails with it."""

    def attempt() -> None:
        try:
            if dist.get_rank() == 0:
                action()
        except OSError as error:
            raise RunError(f"Cannot write the run's files: {error}. Free some space, then resume.") from None

    on_every_rank(attempt)
