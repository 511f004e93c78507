"""Runs a function on several gloo ranks. They fork from one warm process, so a job starts in a second."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.warm"])


def run_on_ranks(count, function, *args, timeout=200):
    """Returns each rank's result. `function` must be defined at the top of a module."""
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            CONTEXT.Process(target=_rank_main, args=(rank, count, Path(scratch), function, args))
            for rank in range(count)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + 1)
            time.sleep(0.02)
        for process in processes:
            process.kill()
            process.join()
        codes = [process.exitcode for process in processes]
        if any(codes):
            failures = sorted(Path(scratch).glob("*.failure"), key=lambda path: path.stat().st_mtime_ns)
            raise RankFailure(f"exit codes {codes}\n" + "".join(path.read_text() for path in failures[:1]))
        return [pickle.loads((Path(scratch) / f"{rank}.result").read_bytes()) for rank in range(count)]


def start_as_job(count, function, *args, logs):
    """As under torchrun, the function joins the other ranks by itself. Each writes to a file in `logs`."""
    from torch.distributed import TCPStore

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    processes = [
        CONTEXT.Process(target=_job_main, args=(rank, count, port, logs, function, args), daemon=True)
        for rank in range(count)
    ]
    for process in processes:
        process.start()
        process.store = store  # which must outlive the ranks
    return processes


def _job_main(rank, count, port, logs, function, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.dup2(os.open(logs / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    function(*args)


class RankFailure(AssertionError):
    pass


def _rank_main(rank, count, scratch, function, args):
    import torch
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store = dist.FileStore(str(scratch / "store"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=120))
    try:
        (scratch / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException:
        (scratch / f"{rank}.failure").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
