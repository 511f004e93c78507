import os
import signal
import sys
import time
from pathlib import Path

from megatron_nvfp4.launch import start_server
from megatron_nvfp4.launch.processes import Processes

# As SGLang does: a spawned worker, and an event loop that shuts down on SIGTERM.
SERVER = """
import asyncio, multiprocessing, os, pathlib, signal, sys, time

def work(folder):
    (folder / "partial").write_text(str(os.getpid()))
    (folder / "partial").rename(folder / "worker")
    time.sleep(600)

async def serve():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, os._exit, 0)
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(pathlib.Path(sys.argv[-1]),))
    worker.start()
    while worker.is_alive():
        await asyncio.sleep(0.01)

if __name__ == "__main__":
    asyncio.run(serve())
"""


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_a_server_outlasts_sigterm_and_is_killed_with_its_workers(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    processes = Processes()
    try:
        command = [sys.executable, "-P", start_server.__file__, "server", str(tmp_path)]
        server = processes.start(command, {"PYTHONPATH": str(tmp_path), "SGLANG_ADMIN_API_KEY": "key"})
        assert within(60, (tmp_path / "worker").exists)
        worker = int((tmp_path / "worker").read_text())
        os.killpg(server.pid, signal.SIGTERM)
        assert not within(1, lambda: server.poll() is not None or not running(worker))
    finally:
        processes.kill_all()
    assert within(60, lambda: not running(worker))
