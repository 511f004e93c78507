"""A server belongs to one run at a time.

While a run has a server, the label of its weights names the run and an address at which the run answers. So
a second run can tell a live owner from a killed one, and every sample says whose weights drew it.
"""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from megatron_nvfp4.engines.control import EngineControl
from megatron_nvfp4.engines.http import CLEANUP_SECONDS, Server, in_background
from megatron_nvfp4.errors import InputError, RunError

_OWNED = re.compile(r"(?P<version>.*) \(run (?P<run>\w+) at (?P<host>\S+):(?P<port>\d{1,5})\)")


class Ownership:
    def __init__(self, control: EngineControl, run: str | None) -> None:
        """Without a `run`, labels stay plain numbers, and other runs are respected but not kept away."""
        self._control, self._run = control, run
        self._listener: socket.socket | None = None
        self._suffix = ""
        self.lost = False

    def claim(self) -> None:
        """Also before each update, to find a run that came meanwhile."""
        server, label = self._control.server, self._control.version()
        owned = _OWNED.fullmatch(label)
        if owned and owned["run"] == self._run:
            return
        if self._listener and (owned or label.isdecimal()):
            self.lost = True
            raise _taken_over(server)
        self.lost = bool(owned and _answers(owned["host"], int(owned["port"]), owned["run"]))
        if owned and self.lost:
            raise InputError(
                f"{server.name} is in use by another run, on {owned['host']}. Wait until that run ends, or "
                "start a server for this one."
            )
        if self._run is not None:
            self._listen(self._run)
            self.publish(owned["version"] if owned else label)

    def publish(self, version: str) -> None:
        self._control.set_version(version + self._suffix)

    @contextmanager
    def relabelled(self, version: str) -> Iterator[None]:
        earlier = self._control.version()
        self.publish(version)
        try:
            yield
        finally:
            with suppress(InputError, RunError):
                if self._control.version(CLEANUP_SECONDS) == version + self._suffix:
                    self._control.set_version(earlier, CLEANUP_SECONDS)

    def release(self) -> None:
        """It must not fail, whatever became of the server."""
        listener, self._listener = self._listener, None
        if listener is not None:
            with suppress(InputError, RunError):
                label = self._control.version(CLEANUP_SECONDS)
                self.lost = not label.endswith(self._suffix)
                if not self.lost:
                    self._control.set_version(label.removesuffix(self._suffix), CLEANUP_SECONDS)
            listener.shutdown(socket.SHUT_RDWR)  # closing alone would not end `accept`
            listener.close()

    def _listen(self, run: str) -> None:
        if self._listener is None:
            self._listener = listener = self._control.server.listen()
            host, port = listener.getsockname()[:2]
            self._suffix = f" (run {run} at {host}:{port})"
            in_background(lambda: _answer_with(run, listener))


def version_in(label: object, run: str | None, server: Server) -> int:
    """The number of the update that drew a sample, which must be one of this run's."""
    owned = _OWNED.fullmatch(str(label))
    version = owned["version"] if owned else str(label)
    if not owned and not version.isdecimal():
        raise RunError(f"{server.name} answered with weight version '{version}'. Was it restarted?")
    if (owned["run"] if owned else None) != run or not version.isdecimal():
        raise _taken_over(server)
    return int(version)


def _taken_over(server: Server) -> RunError:
    return RunError(f"Another run has taken over {server.name}. Give each run servers of its own.")


def _answer_with(run: str, listener: socket.socket) -> None:
    """Until the listener is shut down."""
    while True:
        connection, _ = listener.accept()
        with connection, suppress(OSError):
            connection.sendall(run.encode())


def _answers(host: str, port: int, run: str) -> bool:
    try:
        with socket.create_connection((host, port), CLEANUP_SECONDS) as connection:
            return connection.recv(len(run), socket.MSG_WAITALL) == run.encode()
    except (OSError, OverflowError):
        return False
