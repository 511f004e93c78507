"""The command, and its calibration from files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from megatron_nvfp4.cli import main
from megatron_nvfp4.files.bundled import shipped_configs
from megatron_nvfp4.study.simulate.config import load_simulation
from megatron_nvfp4.study.simulate.measured_run import read_run
from megatron_nvfp4.study.simulate.schedule import Schedule, play

STEP = {"response_tokens": 600, "sync_seconds": 1, "sample_seconds": 5, "train_seconds": 6}
FRESH = STEP | {"kl": 0.01, "logprob_gap": 0.03}
STALE = STEP | {"staleness": 1, "kl": 0.03, "logprob_gap": 0.05, "train_seconds": 8}
STALE |= {"quantization_kl": 0.01, "quantization_gap": 0.03}


def write_run(name, steps, settings=""):
    Path(name).mkdir()
    Path(name, "run.yaml").write_text(f"recipe: nvfp4-rl\nmodel: any\n{settings}")
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))


@pytest.fixture
def simulate(capsys, tmp_path, monkeypatch):
    """Gives the exit code, and the JSON or all that was printed."""
    monkeypatch.chdir(tmp_path)
    write_run("fresh", [FRESH | {"train_seconds": 99, "sync_seconds": 99}, FRESH, FRESH])
    write_run("stale", [FRESH, STALE, STALE], "asynchronous: {max_staleness: 1}")
    probed = {"nvfp4-rl": {"mismatch_kl": 0.04, "mismatch_gap": 0.1}}
    Path("probe.json").write_text(json.dumps({"version": 1, "recipes": probed}))

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(["simulate", *line.split()])
        out, err = capsys.readouterr()
        return stop.value.code, json.loads(out) if "--json" in line else out + err

    return run


def by_bound(result, key):
    return {estimate["max_staleness"]: estimate[key] for estimate in result["estimates"]}


def test_every_shipped_file_gives_an_answer_with_sources(simulate):
    for line in [*shipped_configs("simulations"), *(f"--gpu {name}" for name in shipped_configs("gpus"))]:
        code, result = simulate(f"{line} --set steps=2 --json")
        assert code == 0 and result["best"]["tokens_per_second"] > 0
        assert not [figure for figure in result["assumptions"].values() if "configs/" in figure["source"]]


def test_all_splits_are_ranked_or_marked(simulate):
    _, result = simulate("--gpu h100 --nodes 4 --json")
    tried = {(found["trainer_nodes"], found["sampler_nodes"]) for found in result["estimates"]}
    assert tried == {(2, 2), (3, 1), (4, 4)}
    assert [misfit["trainer_nodes"] for misfit in result["do_not_fit"]] == [1]
    speeds = [found["tokens_per_second"] for found in result["estimates"]]
    assert speeds == sorted(speeds, reverse=True) and result["best"] == result["estimates"][0]
    assert {found["mismatch"] for found in result["estimates"]} == {None}
    code, text = simulate("--gpu h100 --nodes 1")
    assert code == 1 and "Nothing fits" in text and "needs 64 GiB" in text


def test_a_changed_figure_loses_the_source_of_the_old_one(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "version: '1'\nextends: b200\nassumptions:\n  memory_gib: {value: 90}\n"
    )
    (tmp_path / "job.yaml").write_text("extends: qwen3-30b-a3b\ngpu: mine.yaml\n")
    settings = ["assumptions.bf16_tflops=5", "assumptions.nvfp4_tflops=null"]
    given = load_simulation(str(tmp_path / "job.yaml"), settings).assumptions
    assert given.memory_gib.source.endswith("mine.yaml:4") and given.nvfp4_tflops is None
    assert (given.bf16_tflops.value, given.bf16_tflops.source) == (5, "--set assumptions.bf16_tflops=5")


@pytest.mark.parametrize("run", ["fresh", "stale"])
def test_a_replay_drops_the_first_step_and_knows_the_extra_pass(simulate, run):
    _, result = simulate(f"--times-from {run} --json")
    assert by_bound(result, "tokens_per_second") == approx({0: 600 / 12, 1: 600 / 9})
    assert by_bound(result, "sampler_utilisation") == approx({0: 5 / 12, 1: 5 / 9})
    _, result = simulate(f"--times-from {run} --set asynchronous.separate_mismatch=false --json")
    assert by_bound(result, "step_seconds") == approx({0: 12, 1: 7})


def test_a_run_on_separate_nodes_scales_the_model(simulate):
    settings = (
        "engine: {kind: sglang}\njob: {trainer_nodes: 1, engine_nodes: 2}\nrollout: {max_new_tokens: 20}"
    )
    write_run("split", [FRESH | {"response_tokens": 640}] * 2, settings)
    _, result = simulate(
        "qwen3-30b-a3b --times-from split --nodes 3 --set recompute=false --set rollout.prompts_per_step=8 "
        "--set rollout.response_tokens=10 --set rollout.max_new_tokens=20 --json"
    )
    synchronous = {
        found["trainer_nodes"]: found for found in result["estimates"] if not found["max_staleness"]
    }
    assert [synchronous[1][f"{phase}_seconds"] for phase in ("sample", "train", "sync")] == approx([5, 6, 1])
    assert synchronous[2]["train_seconds"] == approx(3)


@pytest.mark.parametrize(
    ("metric", "expected"), [("kl", [0.01, 0.03, 0.09]), ("gap", [0.03, 0.05, (0.03**2 + 0.08**2) ** 0.5])]
)
def test_mismatch_is_measured_where_it_can_be_and_extrapolated_beyond(simulate, metric, expected):
    code, result = simulate(
        f"--times-from stale --set asynchronous.max_staleness=[0,1,2] --set mismatch.metric={metric} "
        "--set mismatch.threshold=0.06 --json"
    )
    assert by_bound(result, "mismatch") == approx(dict(enumerate(expected)))
    assert by_bound(result, "mismatch_basis") == {0: "measured", 1: "measured", 2: "extrapolated"}
    assert by_bound(result, "meets_threshold") == {0: True, 1: True, 2: False}
    assert (code, result["best"]["max_staleness"]) == (0, 1)


def test_a_mismatch_from_bitwise_mode_is_named_as_such(simulate):
    write_run("exact", [STEP | {"kl": 0, "logprob_gap": 0}] * 3, "bitwise: auto")
    assert "exact ran in bitwise mode" in simulate("--mismatch-from exact")[1]
    _, result = simulate("--mismatch-from exact --mismatch-from fresh --json")
    assert result["calibration"]["bitwise_runs"] == ["exact"]


def test_what_was_not_measured_never_meets_a_threshold(simulate):
    code, text = simulate("--set mismatch.threshold=9")
    assert code == 1 and "Mismatch is unknown" in text
    code, result = simulate("--mismatch-from probe.json --set mismatch.threshold=0.05 --json")
    assert (code, result["best"]["max_staleness"]) == (0, 0)
    assert by_bound(result, "meets_threshold") == {0: True, 1: None}
    code, text = simulate("--mismatch-from probe.json --set mismatch.threshold=0.03")
    assert code == 1 and "at least 0.04, over" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--gpu h10", "Did you mean 'h100'"),
        ("--set assumptions.memory_gb=1", "Did you mean 'memory_gib'"),
        ("--set assumptions.bf16_tflops=0", "greater than"),
        ("--set trainer_nodes=8", "none of the 8 nodes"),
        ("--set asynchronous.sync_interval=3", "at least 2"),
        ("--set rollout.response_tokens=9000", "cannot average"),
        ("--set rollout.prompts_per_step=100000", "the limit is"),
        ("--recipe bf16 --mismatch-from probe.json", "measures nvfp4-rl"),
        ("--recipe bf16 --mismatch-from stale", "measures nvfp4-rl"),
        ("--times-from .", "lacks run.yaml"),
        ("--times-from short", "Run it longer"),
        ("--times-from fresh --nodes 2", "a replay keeps"),
        ("--times-from fresh --set assumptions.memory_gib=2", "a replay keeps"),
        ("qwen3-30b-a3b --times-from fresh", "no sampling nodes"),
        ("--plot mine.png", "already exists"),
    ],
)
def test_bad_input_is_refused(simulate, line, message):
    write_run("short", [FRESH])
    Path("mine.png").touch()
    code, text = simulate(line)
    assert code == 2 and message in text


def test_it_plots(simulate):
    Path("a.png").touch()
    assert simulate("--plot a.png --overwrite")[0] == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_it_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from megatron_nvfp4.cli import main; main()"
    assert b"Best estimate" in subprocess.check_output([sys.executable, "-c", script, "simulate"])


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [Schedule(1, 2), Schedule(3, 2)])
def test_the_schedule_is_that_of_a_real_run(simulate, schedule):
    from tests.support.runs import train

    train(Path("real"), "steps=8", "asynchronous={{max_staleness: {}, sync_interval: {}}}".format(*schedule))
    run = read_run(Path("real"))
    timeline = play(run.timings(2, True).batches[:1] * 8, 1, schedule)
    assert [step.staleness for step in run.steps] == timeline.staleness
    assert sum(step.sync_seconds > 0 for step in run.steps) == len(timeline.syncs)
    code, result = simulate("--times-from real --plot real.png --json")
    assert code == 0 and by_bound(result, "mismatch")[1] > 0


def test_a_replay_takes_the_widest_schedule_of_train(simulate):
    write_run("wide", [FRESH, FRESH], "asynchronous: {max_staleness: 1024, sync_interval: 1025}")
    code, result = simulate("--times-from wide --json")
    assert code == 0
    assert (1024, 1025) in {(one["max_staleness"], one["sync_interval"]) for one in result["estimates"]}


def test_a_probe_of_random_weights_is_no_evidence(simulate):
    Path("probe.json").write_text(
        json.dumps(json.loads(Path("probe.json").read_text()) | {"random_weights": True})
    )
    code, printed = simulate("--mismatch-from probe.json")
    assert code == 2 and "random weights" in printed


@pytest.mark.parametrize("option", ["--set assumptions.trainer_efficiency=8", "--gpu"])
def test_a_bad_value_is_blamed_on_its_option_and_not_on_the_file_it_overrides(simulate, option):
    code, printed = simulate(option + " a100" * (option == "--gpu"))
    assert code == 2 and printed.startswith(f"error: {option}: ")
