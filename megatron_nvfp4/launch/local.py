"""Runs a job's role scripts on this machine, in the foreground."""

import os
import secrets
import signal
import subprocess
import time
from collections import deque
from contextlib import suppress

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.launch.job import NODES_VARIABLES, Job
from megatron_nvfp4.launch.slurm import require_usable
from megatron_nvfp4.targets.engine import KEY_VARIABLE

# Hangs up on the role's process group once no one holds the pipe open, so even SIGKILL here ends the job.
_TETHERED = '(read -ru {pipe}; kill -HUP 0) & exec bash "$0" {pipe}<&-'
_LINES_OF_A_FAILURE = 40


def run_locally(job: Job) -> None:
    """The trainer writes to the terminal. Ctrl-C makes it save and stop; a second one stops it at once."""
    folder = job.folder
    _write_files(job)
    env = {NODES_VARIABLES[role.name]: "localhost=127.0.0.1" for role in job.roles}
    env = os.environ | env | {KEY_VARIABLE: os.environ.get(KEY_VARIABLE) or secrets.token_urlsafe(24)}
    running: dict[str, subprocess.Popen[bytes]] = {}

    def request_stop(*_: object) -> None:
        if folder.stop_request.exists():
            raise KeyboardInterrupt
        folder.stop_request.touch()

    watched, held = os.pipe()
    earlier = {n: signal.signal(n, request_stop) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        with (folder.logs / "engine.log").open("ab") as log:
            for role in job.roles:
                output = log if role.name == "engine" else None
                command = ["bash", "-c", _TETHERED.format(pipe=watched), str(folder.script(role.name))]
                running[role.name] = subprocess.Popen(
                    command, env=env, stdout=output, stderr=output, start_new_session=True, pass_fds=[watched]
                )
        while not (ended := [name for name, process in running.items() if process.poll() is not None]):
            time.sleep(0.2)
    finally:
        for process in running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGHUP)
        for process in running.values():
            process.wait()
        os.close(watched)
        os.close(held)
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if code := running[ended[0]].returncode:
        if folder.stop_request.exists():
            raise RunError(f"The job was stopped. Continue it with --resume --out {folder.path}.")
        if ended[0] == "trainer":
            raise RunError(f"The trainer ended with exit code {code}. See its output above.")
        with (folder.logs / "engine.log").open(errors="replace") as lines:
            last = "".join(deque(lines, _LINES_OF_A_FAILURE))
        raise RunError(f"The engine ended with exit code {code}. {lines.name} ends with:\n{last}")


def _write_files(job: Job) -> None:
    folder = job.folder
    try:
        entries = [path.name for path in folder.path.iterdir()] if folder.path.exists() else []
        require_usable(job, entries, started=False)
        folder.logs.mkdir(parents=True, exist_ok=True)
        for path, text in job.files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text)
        folder.stop_request.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder.path}: {error.strerror}. Choose another --out.") from None
