"""A process that is held in the middle of its work, and then sent Ctrl-C or SIGKILL."""

import os
import signal
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

from megatron_nvfp4.checkpoints.writer import CheckpointWriter
from megatron_nvfp4.engines.builtin import InProcessEngine
from megatron_nvfp4.engines.control import SGLangControl
from megatron_nvfp4.engines.sglang.sampling import SGLangSampler
from megatron_nvfp4.launch.processes import children_of
from megatron_nvfp4.rl.learner.optimizer import Trainer
from tests.support.ranks import CONTEXT
from tests.support.waiting import wait_until

INTERRUPTED, KILLED = 130, -signal.SIGKILL
PLACES = {
    "sync": (InProcessEngine, "finish"),
    "write": (os, "fsync"),
    "commit": (CheckpointWriter, "commit"),
    "training": (Trainer, "update"),
    "updating a server": (SGLangControl, "flush"),
    "waking": (SGLangControl, "resume"),
    "sampling": (SGLangSampler, "_require_sound"),
    "falling asleep": (SGLangControl, "sleep"),
}

until = partial(wait_until, seconds=120, pause=0.01)


def descendants(pid):
    return [found for child in children_of(pid) for found in (child, *descendants(child))]


def command_of(pid):
    """Empty once the process has ended."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:-1]
    return []


@contextmanager
def leaving_no_process(pid):
    family = [pid, *descendants(pid)]
    try:
        yield
        until(lambda: not any(map(command_of, family)), seconds=30)
    finally:
        for member in filter(command_of, family):
            os.kill(member, signal.SIGKILL)


class Victim:
    """Leads a process group, as a command in a terminal does. It forks from the tests' warm process."""

    def __init__(self, scratch, place, function, *arguments, due=None):
        self.held, self.released, self.log = (scratch / name for name in ("held", "released", "stderr"))
        process = CONTEXT.Process(target=self._main, args=(place, due, function, arguments))
        process.start()
        self.process = process

    def _main(self, place, due, function, arguments):
        os.setsid()
        os.dup2(os.open(self.log, os.O_WRONLY | os.O_CREAT), 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if place:
            original = getattr(*PLACES[place])

            def hold(*given):
                if due is None or due.exists():
                    self.held.touch()
                    until(self.released.exists)
                return original(*given)

            patch.object(*PLACES[place], hold).start()
        function(*arguments)

    def stop(self, how, ready=None):
        """Returns the exit code."""
        pid = self.process.pid
        until(lambda: (ready or self.held.exists)() or not self.process.is_alive())
        assert self.process.is_alive(), self.log.read_text()
        with leaving_no_process(pid):
            if how == "kill":
                os.kill(pid, signal.SIGKILL)
            for _ in range({"ctrl-c": 1, "ctrl-c twice": 2}.get(how, 0)):
                os.killpg(pid, signal.SIGINT)
                time.sleep(0.2)
            if how != "kill":
                self.released.touch()
        self.process.join()
        return self.process.exitcode
