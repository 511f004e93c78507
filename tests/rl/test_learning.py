"""The command as users run it, at full length."""

import json
import resource
import subprocess
import sys

import pytest

from megatron_nvfp4.rl import loop
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.preflight import prepare_run
from tests.support.data import dapo_rows, write_parquet
from tests.support.runs import metrics_in


def command(out, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "megatron_nvfp4", "train", "--recipe", "nvfp4-rl", "--out", out, *arguments],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()], done


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_demo_learns(tmp_path, seed):
    metrics, done = command(tmp_path, "--set", f"seed={seed}")
    rewards = [line["reward"] for line in metrics]
    fifth = len(rewards) // 5
    print(done.stderr)
    assert sum(rewards[-fifth:]) / fifth >= sum(rewards[:fifth]) / fifth + 0.15
    assert "warning" not in (done.stdout + done.stderr).lower()


@pytest.mark.slow
def test_granite_takes_two_steps_with_no_gap_within_20_gb(tmp_path):
    metrics, _ = command(tmp_path, "granite-cpu")
    print(*metrics, sep="\n")
    assert [line["grad_norm"] > 0 for line in metrics] == [True, True]
    assert [(line["logprob_gap"], line["kl"]) for line in metrics] == [(0.0, 0.0)] * 2
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 < 20e9  # the save included


@pytest.mark.slow
def test_granite_has_a_gap_outside_bitwise_mode(tmp_path):
    metrics, _ = command(tmp_path, "granite-cpu", "--set", "bitwise=false", "--set", "checkpoints.save=false")
    print(*metrics, sep="\n")
    assert [0 < line["logprob_gap"] < 0.4 for line in metrics] == [True, True]


# On these prompts, one more rounding moves the trainer's own logprobs by up to 0.4 under 4-bit activations.
# That would hide a fault, so the ordinary path is checked without them.
@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "bitwise", "most"), [("nvfp4-rl", True, 0), ("nvfp4-w4a16", False, 0.1)])
def test_granite_takes_steps_on_parquet_in_dapo_s_layout_with_evaluation(tmp_path, recipe, bitwise, most):
    training = write_parquet(tmp_path / "train.parquet", dapo_rows(16)[1::2])
    held_out = write_parquet(tmp_path / "test.parquet", dapo_rows(16)[::2])
    settings = [f"evaluation.prompts={held_out}", "evaluation.every=1", "evaluation.samples_per_prompt=2"]
    settings += [
        "checkpoints.save=false",
        "optimizer.micro_batch_tokens=512",
        f"bitwise={bitwise}",
        f"recipe={recipe}",
    ]
    loop.train(prepare_run(load_run_config("granite-cpu", settings, prompts=str(training)), tmp_path / "run"))
    metrics = metrics_in(tmp_path / "run")
    print(*metrics, (tmp_path / "run/transcripts.jsonl").read_text(), sep="\n")
    assert len(metrics) == 2 and all(line["logprob_gap"] <= most for line in metrics)
    assert all(any(line[name] for line in metrics) for name in ("grad_norm", "eval_reward"))
