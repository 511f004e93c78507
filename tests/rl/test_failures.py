"""A job of several ranks ends soon after one of them fails, and that rank's message comes first."""

import os
import signal
import threading
import time
from unittest.mock import patch

import pytest

from megatron_nvfp4 import RunError, cli
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.sampler.engine import BuiltInSampler
from megatron_nvfp4.trainer import failures
from tests.support.ranks import start_as_job
from tests.support.runs import SHORT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long


def train_with(out, owner, name, on_last_rank, on_the_others, *settings):
    """In the second step, those functions take the method's place."""
    original, calls = getattr(owner, name), []

    def strike(self, *args):
        calls.append(None)
        if len(calls) < 2:
            return original(self, *args)
        (out.parent / "struck").touch()
        return (on_last_rank if os.environ["RANK"] == "2" else on_the_others)(self)

    words = [f"--set={setting}" for setting in (*SHORT, "rollout.prompts_per_step=3", *settings)]
    with patch.object(owner, name, strike), patch.object(failures, "_CLEANUP_SECONDS", 5):
        cli.main(["train", "--out", str(out), *words])


def outcome_of(tmp_path, *arguments):
    """Each rank's exit code and last words."""
    ranks = start_as_job(3, train_with, tmp_path / "run", *arguments, logs=tmp_path)
    try:
        wait_until(lambda: (tmp_path / "struck").exists() or any(rank.exitcode for rank in ranks), 120, 0.1)
        wait_until(lambda: not any(rank.is_alive() for rank in ranks), 30, 0.1)
    finally:
        for rank in ranks:
            rank.kill()
    logs = [(tmp_path / f"{rank}.log").read_text() for rank in range(3)]
    return [rank.exitcode for rank in ranks], [log[log.find("error:") :] for log in logs]


def hang(_):
    threading.Event().wait()  # as in an NCCL collective, which sees nothing of a rank's end


def run_out_of_memory(_):
    raise MemoryError("no room")


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def lose_the_server(_):
    raise RunError("The server is gone.")


def sample_until_cancelled(sampler):
    while not sampler.cancelled.is_set():
        time.sleep(0.1)


def test_an_error_on_one_rank_is_printed_and_ends_ranks_that_hang(tmp_path):
    codes, logs = outcome_of(tmp_path, Trainer, "backward", run_out_of_memory, hang)
    assert codes == [1, 1, 1]
    assert logs[2].startswith("error: Rank 2 failed.") and "MemoryError: no room" in logs[2]
    assert logs[0].startswith("error: Rank 2 has ended")


def test_a_killed_rank_ends_ranks_that_hang(tmp_path):
    codes, logs = outcome_of(tmp_path, Trainer, "backward", die, hang)
    assert codes == [1, 1, -signal.SIGKILL] and logs[0].startswith("error: Rank 2 has ended")


def test_one_rank_s_lost_server_stops_the_others_sampling_and_all_save(tmp_path):
    strikes = lose_the_server, sample_until_cancelled
    codes, logs = outcome_of(
        tmp_path, BuiltInSampler, "generate", *strikes, "asynchronous.max_staleness=1", "steps=4"
    )
    assert codes == [1, 1, 1]
    assert all(log.startswith("error: The server is gone.") and "Step 1 is saved" in log for log in logs)
