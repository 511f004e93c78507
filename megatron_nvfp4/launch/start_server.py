"""Runs a job's SGLang server: python -P start_server.py MODULE [ARGS].

SGLang shuts down on the SIGTERM that announces a pre-emption, while the trainer still needs it to finish
its step and save, so it may not take that signal over. It reads its admin key from the environment, but the
key of its other routes only from a flag, which is added here, where no process listing shows it.

This file is run by SGLang's interpreter, so it imports nothing of this package.
"""

import os
import runpy
import signal
import sys
from typing import Any

_install = signal.signal


def _install_unless_sigterm(number: int, handler: Any) -> Any:
    return _install(number, signal.SIG_IGN if number == signal.SIGTERM else handler)


if __name__ == "__main__":
    signal.signal = _install_unless_sigterm  # type: ignore[assignment]
    del sys.argv[0]
    sys.argv.insert(1, f"--api-key={os.environ['SGLANG_ADMIN_API_KEY']}")
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
