"""A reward that holds a job's first attempt until its trainer is told to stop.

A short run could otherwise end before the test's signal arrives.
"""

import os
import signal
from pathlib import Path

from megatron_nvfp4.tasks.rewards import exact_match
from tests.support.waiting import wait_until


def held(response, label):
    if "SLURM_RESTART_COUNT" not in os.environ:
        Path("held").write_text("waiting for the signal")
        # The handler is the trainer's flag, so the reward must run in the trainer's process.
        wait_until(signal.getsignal(signal.SIGUSR1).is_set, seconds=900, pause=0.1)
    return exact_match(response, label)
