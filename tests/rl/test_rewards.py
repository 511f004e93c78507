"""Rewards: what they are given, what `math` pays for, and what happens when one fails."""

import asyncio
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.errors import Stopped
from megatron_nvfp4.rl import find_reward
from megatron_nvfp4.rl.stop_signals import deferred_stop
from megatron_nvfp4.tasks.reward_pool import Answer, Failure, RewardPool, Scoring
from megatron_nvfp4.tasks.rewards import Reward, Score
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("response", "label", "score"),
    [
        (r"<think>It could be \boxed{8}, unless", "8", 0),
        (r"<think>\boxed{8}</think>", "8", 0),
        (r"<think>\boxed{8}</think> It is 9.", "8", 0),
        (r"<think>\boxed{8}</think> It is 9.", "9", 1),
        (r"\boxed{8}, no.</think>\boxed{9}", "9", 1),
        (r"<think>a</think>\boxed{9}<think>or", "9", 0),
        (r"[THINK]\boxed{8}", "8", 0),
        ("Perhaps \\boxed{8}. No.\n**Answer:** 9", "8", 0),
        ("Perhaps \\boxed{8}. No.\n**Answer:** 9", "9", 1),
        (r"Answer: 2\sqrt{3}", "2", 0),
        (r"Answer: 2\sqrt{3}.", r"\sqrt{12}", 1),
        ("The answer to 95 times 25 is 2375.", "2375", 1),
        ("The answer to 95 times 25 is 2375.", "95", 0),
        (r"The answer to it, \boxed{7}, is above 5.", "7", 1),
        ("Answer: 12 apples", 12, 1),
        (r"\boxed{3 \times 10^{-8}}", "3e-8", 1),
        (r"\boxed{4 \times 10^{-8}}", "3e-8", 0),
        (r"\boxed{3 \times 10^{-40}}", r"4 \times 10^{-40}", 0),
        (r"\boxed{1.6 \times 10^{-19}}", "1.60E-19", 1),
        (r"\boxed{0}", "1e-30", 0),
        (r"\boxed{0.00000001}", "0", 0),
        (r"\boxed{x = 2e-9}", "3e-9", 0),
        (r"\boxed{(1e-9, 2)}", "(3e-9, 2)", 0),
        (r"\boxed{\pi \cdot 10^{-30}}", r"\sqrt{2} \cdot 10^{-30}", 0),
        (r"\boxed{4.7 \times 10^{33}}", "4.7e33", 1),
        (r"\boxed{4.8 \times 10^{33}}", "4.7e33", 0),
        ("It is 47e+32.", "4.7e33", 1),
        (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        (r"\boxed{0.33}", r"\frac{1}{3}", 0),
        (r"\boxed{np.exp(-1./3)}", "np.exp(-1./3)\n", 1),
    ],
)
def test_math_pays_for_the_final_answer_by_its_value(response, label, score):
    assert find_reward("math")(response, label) == score


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (
            "$3$, $5$ and $8$",
            [r"\boxed{8, 3, 5}", r"\boxed{3}, \boxed{5} and \boxed{8}"],
            [r"\boxed{8}", r"\boxed{3, 5, 8, 9}"],
        ),
        (r"\(1/2\) or \(6\)", [r"\boxed{0.5; 6}", "Answer: 6 or 0.5"], [r"\boxed{6}", "Answer: 0.5"]),
        ("$-4$; $4$", [r"\boxed{\pm 4}"], [r"\boxed{4}"]),
        ("6; 6", [r"\boxed{6, 6}"], [r"\boxed{6}", r"\boxed{12}"]),
        (
            "(i) 3 (ii) 8",
            [r"(i) is 3, and (ii) is \boxed{8}.", r"\boxed{3, 8}"],
            [r"\boxed{8, 3}", r"\boxed{8}", r"\boxed{11}"],
        ),
        ("1. $x^2$\n2. $8$", [r"First \boxed{x \cdot x}. Then, after all that, \boxed{8}"], [r"\boxed{8}"]),
        ("3\n-8", [r"\boxed{3 \\ -8}"], [r"\boxed{-5}", r"\boxed{-8}"]),
        (r"2, $\sqrt{3}$", [r"\boxed{\sqrt{3}, 2}"], [r"\boxed{\sqrt{3}}"]),
        ("100, 200", [r"\boxed{100,200}"], [r"\boxed{200}"]),
        ("$x=1$, $y=6$", [r"\boxed{x = 1, y = 6}"], [r"\boxed{y=6}", r"\boxed{x=6, y=1}"]),
        ("Part 1: 3. Part 2: 8", [r"\boxed{3, 8}"], [r"\boxed{8}"]),
        ("3 | 8", [r"\boxed{3, 8}"], [r"\boxed{8}"]),
        ("(1)3\uff1b(2)8", [r"\boxed{3, 8}"], [r"\boxed{8}"]),
        # These have one part.
        (r"\frac 1 2", [r"\boxed{0.5}"], [r"\boxed{2}"]),
        ("$2^n$ for all $n$", [r"\boxed{2^{n}}"], [r"\boxed{n}"]),
        ("11", [r"\boxed{11}."], [r"\boxed{3 8}", r"\boxed{3 \\ 11}"]),
        ("$y$ = $5$", [r"\boxed{5}"], [r"\boxed{6}"]),
        (r"$5$ $\mathrm{cm}$", [r"\boxed{5}"], [r"\boxed{6}"]),
        ("12 000", [r"\boxed{12,000}"], [r"\boxed{0}"]),
        ("(1, 2]", [r"\boxed{(1,2]}"], [r"\boxed{2}"]),
        ("x +\n1", [r"\boxed{1 + x}"], [r"\boxed{1}"]),
        ("f(a) + f(b) - 1", [r"\boxed{f(b) + f(a) - 1}"], [r"\boxed{-1}"]),
    ],
)
def test_math_pays_only_for_every_part(label, right, wrong):
    reward = find_reward("math")
    assert [response for response in right + wrong if reward(response, label)] == right


@pytest.mark.parametrize("name", ["math", "exact"])
def test_a_thought_that_the_prompt_opened_must_be_closed(name):
    scores = [find_reward(name)(response, "8", in_thought=True) for response in ("8", "7?</think>\n8")]
    assert scores == [0, 1]


def test_math_scores_the_same_in_other_threads():
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(find_reward("math"), [r"\boxed{2/8}", r"\boxed{0.3}"], ["0.25"] * 2)) == [1, 0]


def test_math_pays_nothing_for_a_response_that_was_cut_off():
    assert find_reward("math")(r"\boxed{8}", "8", truncated=True) == 0


def passing_on(function):
    return lambda *args, **options: function(*args, **options)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda text, row: len(row), Score(5)),
        (passing_on(lambda response, label: 1), Score(1)),
        (functools.partial(lambda response, label, scale: scale, scale=2), Score(2)),
        (lambda response, label, row: row["level"], Score(3)),
        (lambda response, label, *, truncated=False: truncated, Score(1)),
        (lambda response, label, **more: len(more), Score(2)),
        (lambda *_: {"right": 1, "short": 0.5}, Score(1.5, {"right": 1, "short": 0.5})),
        (lambda *_: {"right": 1, "why": "Sound."}, Score(1, {"right": 1}, {"why": "Sound."})),
        (lambda *_: asyncio.sleep(0, 7), Score(7)),
        (lambda *_: {"score": -1, "acc": False}, Score(-1, {"acc": 0})),
    ],
)
def test_a_reward_gets_what_it_asks_for(function, expected):
    assert Reward("mine", function).score("text", "label", row={"level": 3}, truncated=True) == expected


def test_a_reward_that_cannot_be_called_is_refused_at_once():
    with pytest.raises(InputError, match="must take a response and a label"):
        Reward("mine", lambda response, label, extra_info: 0)


def obey(response, label):
    match response:
        case "raise":
            raise KeyError("column")
        case "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN) if label == "deaf" else None
            time.sleep(600)
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "terminate":
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            child.terminate()
            child.join()
            return child.exitcode
        case "fork":
            child = os.fork() or sys.exit(3)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        case "nan":
            return float("nan")
        case "meet":  # returns only if another call runs at the same time
            (Path(label) / str(os.getpid())).touch()
            wait_until(lambda: len(list(Path(label).iterdir())) == 2, 30, 0.01)
    return len(response)


def scored(*responses, label="x", **settings):
    with closing(RewardPool(Reward("obey", obey), Scoring(**settings))) as pool:
        return pool.score([Answer(response, label, {}, False) for response in responses])


def test_rewards_run_side_by_side(tmp_path):
    assert scored("meet", "meet", "a", label=str(tmp_path), workers=2) == [Score(4), Score(4), Score(1)]


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_can_start_and_end_processes(workers):
    with deferred_stop() as stop_requested:
        assert scored("terminate", "fork", workers=workers) == [Score(-signal.SIGTERM), Score(3)]
    assert not stop_requested.is_set()


def test_an_async_reward_keeps_its_event_loop():
    loops = set()

    async def count_loops(response, label):
        loops.add(asyncio.get_running_loop())
        return len(loops)

    with closing(RewardPool(Reward("judge", count_loops), Scoring(workers=1))) as pool:
        assert pool.score([Answer("", "", {}, False)] * 2) == [Score(1)] * 2


FAULTS = {"raise": "raised KeyError", "hang": "ran past", "nan": "finite number", "crash": "exit code -9"}


@pytest.mark.parametrize(("fault", "workers"), [*((fault, 1) for fault in FAULTS), ("raise", 0), ("hang", 0)])
def test_a_failure_costs_one_sample_or_stops(fault, workers):
    settings = {"workers": workers, "timeout_seconds": 1 if fault == "hang" else 60}
    first, failed, last = scored("a", fault, "abc", on_failure="skip", **settings)
    assert (first, last) == (Score(1), Score(3))
    assert isinstance(failed, Failure) and FAULTS[fault] in failed.reason
    with pytest.raises(RunError, match=FAULTS[fault]):
        scored("a", fault, **settings)


def test_a_hung_reward_can_be_cancelled():
    with closing(RewardPool(Reward("obey", obey), Scoring())) as pool:
        threading.Timer(0.2, pool.cancelled.set).start()
        with pytest.raises(Stopped):
            pool.score([Answer("hang", "deaf", {}, False)])


def test_a_reward_that_needs_the_gpu_moves_into_the_trainer(caplog):
    trainer = os.getpid()

    def on_gpu(response, label):  # stands in for PyTorch, and raises what it does
        if os.getpid() != trainer:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        return 1

    with closing(RewardPool(Reward("model", on_gpu), Scoring())) as pool:
        assert pool.score([Answer("", "", {}, False)]) == [Score(1)]
    assert "trainer's process" in caplog.text


def test_nothing_that_a_reward_started_outlives_a_killed_trainer():
    program = """
import subprocess
from megatron_nvfp4.rl.stop_signals import deferred_stop
from megatron_nvfp4.tasks.reward_pool import Answer, RewardPool, Scoring
from megatron_nvfp4.tasks.rewards import Reward
hang = Reward("hang", lambda *_: subprocess.call("echo started; sleep 600", shell=True))
RewardPool(hang, Scoring()).score([Answer("", "", {}, False)])
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline() == b"started\n"
        trainer.kill()
        trainer.communicate(timeout=30)  # ends once no process holds the pipe
