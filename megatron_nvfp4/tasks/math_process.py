"""Compares answers in helper processes, for threads: Math-Verify's time limits work only in a main thread."""

import json
import os
import subprocess
import sys
import threading

from megatron_nvfp4.errors import RunError

_MOST_HELPERS = 4
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; from megatron_nvfp4.tasks.math_process import serve; serve()"
)


class _Helpers:
    """Each ends when its input closes, and so with this process."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._free = threading.Semaphore(_MOST_HELPERS)

    def compare(self, answer: str, label: str) -> bool:
        with self._free:
            try:
                helper = self._idle.pop()
            except IndexError:
                pipe, command = subprocess.PIPE, [sys.executable, "-c", _PROGRAM, *sys.path]
                helper = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
            assert helper.stdin and helper.stdout
            print(json.dumps([answer, label]), file=helper.stdin, flush=True)
            if not (line := helper.stdout.readline()):
                raise RunError(f"The process of the reward 'math' ended with exit code {helper.wait()}.")
            self._idle.append(helper)
            return json.loads(line)


compare_in_helper = _Helpers().compare


def serve() -> None:
    from megatron_nvfp4.tasks.math_reward import is_right

    results, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(is_right(*json.loads(line))), file=results, flush=True)
