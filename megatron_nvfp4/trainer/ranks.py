"""This process's part in a Megatron job: joining it, and work that all ranks must finish or fail together."""

import gc
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from megatron_nvfp4.errors import Diverged, InputError, RunError
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.trainer.cpu import megatron_on_cpu
from megatron_nvfp4.trainer.failures import VOTE_SECONDS, ending_together, is_ending, report_failure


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
        # Each gloo group has a socket for every other rank, and the usual limit is 1,024 files.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        dist.init_process_group(backend, timeout=timeout)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        with ending_together() if dist.get_world_size() > 1 else nullcontext():
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def megatron_ranks(parallel: Parallelism, seed: int) -> Iterator[None]:
    """Sets up Megatron's process groups and random state for one layout."""
    with megatron_on_cpu(), process_group():
        from megatron.core import parallel_state, tensor_parallel

        create = parallel_state.create_group
        only = "nccl" if "nccl" in dist.get_backend() else "gloo"

        def create_group(*given: Any, backend: str | None = None, **options: Any) -> Any:
            """Or each of Megatron's groups would inherit a gloo mesh beside NCCL, and never use it."""
            return create(*given, backend=backend or only, **options)

        with patch.object(parallel_state, "create_group", create_group):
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
        except Diverged:
            raise  # an ablation goes on with its next run
        except BaseException as error:
            report_failure(error)
            raise
        finally:
            if not is_ending():
                parallel_state.destroy_model_parallel()


def gather_from_all[T](local: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """`local` from every rank of the group, in rank order. All of them must call this together."""
    if dist.get_world_size(group) == 1:
        return [local]
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, local, group=group)
    return gathered


class FailureVote:
    """Asks all ranks a question after a failure, when some may be dead or waiting in another collective."""

    def __init__(self, seconds: float = VOTE_SECONDS) -> None:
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
