"""The processes of one node: started deaf to SIGTERM, and never left behind."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from megatron_nvfp4.errors import RunError


class Processes:
    """Slurm announces a pre-emption with SIGTERM to every process, and only the ranks should act on it."""

    def __init__(self) -> None:
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, **(env or {})},
                start_new_session=True,
                preexec_fn=_ignore_requests_to_stop,
            )
        except OSError as error:
            raise RunError(
                f"Cannot start {command[0]}: {error.strerror}. Correct the cluster config."
            ) from None
        self._started.append(process)
        return process

    def kill_all(self) -> None:
        for process in self._started:
            # torchrun gives each rank a session of its own.
            for leader in [*(children_of(process.pid) if process.poll() is None else ()), process.pid]:
                with suppress(ProcessLookupError):
                    os.killpg(leader, signal.SIGKILL)
            process.wait()

    def forget(self, process: subprocess.Popen[bytes]) -> None:
        """For one that has ended, whose id may go to another process."""
        self._started.remove(process)


def _ignore_requests_to_stop() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)


def children_of(parent: int) -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                found.append(int(path.parent.name))
    return found
