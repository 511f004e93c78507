"""Evaluation, transcripts, dynamic sampling and failing rewards, in whole runs."""

import json
import os
import signal
import time

import pytest

from megatron_nvfp4 import RunError
from megatron_nvfp4.errors import Stopped
from megatron_nvfp4.rl import register_reward
from tests.support.data import dapo_rows, write_parquet
from tests.support.ranks import run_on_ranks
from tests.support.runs import metrics_in, share_of_letters, train

UNSAVED = ("checkpoints.save=false", "optimizer.lr=1e-2")


@register_reward("by-row")
def by_row(response, label, row, truncated):
    """Only the samples of every third prompt differ."""
    differs = int(row["extra_info"]["index"]) % 3 == 0
    return {"letters": share_of_letters(response, label) * differs, "ended": 0 * truncated}


@register_reward("fussy")
def fussy(response, label):
    return 1 / sum(map(str.isalpha, response))


@pytest.fixture
def data(tmp_path):
    training, held_out = (write_parquet(tmp_path / f"{n}.parquet", dapo_rows(n, 10 * n)) for n in (12, 3))
    return f"prompts={training}", f"evaluation.prompts={held_out}"


def transcripts_in(out):
    return [json.loads(line) for line in (out / "transcripts.jsonl").read_text().splitlines()]


def without(prefixes, metrics):
    return [{key: value for key, value in line.items() if not key.startswith(prefixes)} for line in metrics]


@pytest.mark.long
def test_evaluation_sees_the_step_s_weights_and_leaves_training_alone(tmp_path, data):
    settings = (*UNSAVED, "steps=3", "evaluation.samples_per_prompt=8", "tracking.transcripts=24")
    watched = train(tmp_path / "watched", *settings, *data, "evaluation.every=2")
    assert ["eval_reward" in line for line in watched] == [False, True, False]
    assert ["eval_start_reward" in line for line in watched] == [True, False, False]
    assert [line["weight_version"] for line in watched] == [1, 2, 3]
    assert without("eval_", watched) == train(tmp_path / "alone", *settings, data[0])
    shown = [line for line in transcripts_in(tmp_path / "watched") if line["kind"] == "evaluation"]
    assert {line["label"] for line in shown} == {
        row["reward_model"]["ground_truth"] for row in dapo_rows(3, 30)
    }
    assert watched[1]["eval_reward"] == pytest.approx(
        sum(share_of_letters(x["response"], "") for x in shown) / 24
    )
    for lr in ("0.1", "0"):
        train(tmp_path / lr, *settings, *data, "steps=1", "evaluation.every=1", f"optimizer.lr={lr}")
    pairs = zip(transcripts_in(tmp_path / "0.1"), transcripts_in(tmp_path / "0"), strict=True)
    assert {after["kind"] for after, before in pairs if after != before} == {"evaluation"}


def test_the_new_metrics(tmp_path):
    settings = ("optimizer.updates_per_step=2", "optimizer.warmup_steps=2", "rollout.max_new_tokens=40")
    first, second = train(tmp_path, *UNSAVED, *settings, "tracking.transcripts=16")
    assert (first["lr"], second["lr"]) == (5e-3, 1e-2)
    assert 4 < first["entropy"] < 5.55  # a little below that of 256 equally likely bytes
    assert 0 < first["clipped_share"] < 0.5
    shown = transcripts_in(tmp_path)[:16]
    assert 0 < first["truncated_share"] == sum(line["truncated"] for line in shown) / 16 < 1


@pytest.mark.long
def test_masked_responses_give_no_gradient(tmp_path):
    with pytest.raises(RunError, match="mask_truncated left out the 100%"):
        train(tmp_path, *UNSAVED, "steps=1", "rollout.max_new_tokens=1", "objective.mask_truncated=true")
    [line] = metrics_in(tmp_path)
    assert (line["truncated_share"], line["grad_norm"], line["clipped_share"]) == (1, 0, 0)
    assert line["groups_with_signal"]


@pytest.mark.long
def test_the_length_penalty_is_learned_from_but_not_reported(tmp_path):
    settings = ("steps=1", "reward=exact", "rollout.max_new_tokens=40", "objective.overlong_buffer=20")
    [line] = train(tmp_path, *UNSAVED, *settings)
    assert line["reward"] == 0 and line["grad_norm"] > 0


DYNAMIC = ("reward=by-row", "rollout.dynamic_sampling=true", "evaluation.every=2", "steps=3")


@pytest.mark.long
def test_dynamic_sampling_fills_each_step_and_resumes_exactly(tmp_path, data):
    whole = train(tmp_path / "whole", *data, *DYNAMIC)
    assert all(line["groups_with_signal"] == 2 and line["reward/letters"] == line["reward"] for line in whole)
    assert sum(line["sampled_groups"] for line in whole) > 6
    train(tmp_path / "parts", *data, *DYNAMIC, "steps=2")
    assert train(tmp_path / "parts", *data, *DYNAMIC, resume=True) == whole
    assert transcripts_in(tmp_path / "parts") == transcripts_in(tmp_path / "whole")


def test_dynamic_sampling_gives_up_after_its_rounds(tmp_path):
    settings = ("steps=1", "reward=exact", "rollout.dynamic_sampling=true", "rollout.max_sampling_rounds=3")
    [line] = train(tmp_path, *UNSAVED, *settings)
    assert (line["sampled_groups"], line["groups_with_signal"]) == (6, 0)


@pytest.mark.long
def test_evaluation_and_dynamic_sampling_ahead_of_the_trainer_on_two_ranks(tmp_path, data):
    ahead = (
        *UNSAVED,
        *data,
        *DYNAMIC,
        "steps=4",
        "asynchronous.max_staleness=2",
        "asynchronous.sync_interval=2",
    )
    often, seldom = (
        run_on_ranks(2, train_here, tmp_path / every, *ahead, f"evaluation.every={every}")[0]
        for every in "14"
    )
    assert [line["staleness"] for line in often] == [0, 1, 2, 1]
    assert all(line["groups_with_signal"] == 2 and "eval_reward" in line for line in often)
    assert without(("eval_", "weight_version"), often) == without(("eval_", "weight_version"), seldom)


def train_here(*arguments):
    """So that each rank imports this module's rewards."""
    return train(*arguments)


def test_a_failed_reward_costs_its_sample(tmp_path):
    [line] = train(tmp_path, *UNSAVED, "steps=1", "reward=fussy", "scoring.on_failure=skip")
    assert 0 < line["failed_rewards"] < 16 and line["grad_norm"] > 0
    assert "ZeroDivisionError" in transcripts_in(tmp_path)[0]["failure"]


@pytest.mark.parametrize("fault", ["raises", "hangs"])
@pytest.mark.long
def test_a_reward_that_fails_or_is_interrupted_leaves_a_checkpoint(tmp_path, fault):
    trainer = os.getpid()

    @register_reward(fault)
    def after_one_step(response, label):
        if not (tmp_path / "metrics.jsonl").stat().st_size:
            return share_of_letters(response, label)
        for _ in range(2 if fault == "hangs" else 0):
            os.kill(trainer, signal.SIGTERM)
            time.sleep(0.5)
        time.sleep(600 if fault == "hangs" else 0)
        raise OSError("no judge")

    with pytest.raises(Stopped if fault == "hangs" else RunError) as failure:
        train(tmp_path, f"reward={fault}", "scoring.workers=1")
    assert "Step 1 is saved" in failure.value.__notes__[0]
    assert len(metrics_in(tmp_path)) == 1 and (tmp_path / "checkpoints/iter_0000001").is_dir()
