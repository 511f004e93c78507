"""A resumed run is the one that was saved, and a checkpoint is one that a run can go on from."""

import json
import shutil
from itertools import count, islice
from unittest.mock import patch

import pytest

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.cli import main
from megatron_nvfp4.launch import plan_job
from megatron_nvfp4.rl import loop, register_reward
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.preflight import notices, prepare_run
from megatron_nvfp4.rl.setup.saved_settings import requested_settings
from megatron_nvfp4.sampler.engine import BuiltInSampler
from tests.support.models import save_hugging_face_model
from tests.support.runs import SHORT, metrics_in, prepare, train

register_reward("reads-hint")(lambda response, label, row: len(response) * row["hint"])
TURNS = count()
register_reward("in-turn")(lambda response, label: next(TURNS) % 2)
register_reward("few-differ")(lambda response, label: next(TURNS) % 2 * (int(label) % 7 == 0))


def write_prompts(path, numbers, hint=1):
    path.write_text("\n".join(json.dumps({"prompt": f"{n}?", "label": n, "hint": hint}) for n in numbers))
    return f"prompts={path}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model = save_hugging_face_model(folder / "model", "qwen3_moe", vocab_size=256)
    (folder / "mine.yaml").write_text(f"recipe: bf16\nmodel: {model}\noptimizer: {{lr: 0.5, clip_grad: 3}}")
    settings = [*SHORT, "steps=1", "optimizer.lr=0.001", "reward=reads-hint", "byte_tokens=true"]
    settings += ["data.tools_column=null", write_prompts(folder / "p.jsonl", range(5))]
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "train",
                str(folder / "mine.yaml"),
                "--out",
                str(folder / "run"),
                *(f"--set={s}" for s in settings),
            ]
        )
    return folder


def resumed(saved, *settings, config=None, changes=()):
    requested = requested_settings(saved / "run/run.yaml", config, settings)
    return prepare_run(requested.config, saved / "run", resume=True, changes=changes)


def test_earlier_commands_win_over_the_config_and_its_edits_apply(saved):
    (saved / "edited.yaml").write_text("extends: mine.yaml\noptimizer: {clip_grad: 4}")
    run = resumed(saved, "steps=2", "data.tools_column=null", config=saved / "edited.yaml")
    assert (run.config.optimizer.lr, run.config.data.tools_column) == (0.001, None)
    assert [line for line in notices(run) if "Changing" in line] == [
        "Changing steps from 1 to 2.",
        "Changing optimizer.clip_grad from 3.0 to 4.0.",
    ]


def test_copies_of_the_model_and_the_data_are_the_same(saved, tmp_path):
    model = shutil.copytree(saved / "model", tmp_path / "model")
    rows = map(json.loads, (saved / "p.jsonl").read_text().splitlines())
    (tmp_path / "p.json").write_text(json.dumps(list(rows), indent=1, sort_keys=True))
    run = resumed(saved, f"model={model}", f"prompts={tmp_path / 'p.json'}")
    assert run.fingerprints == run.saved_fingerprints


def test_the_model_s_weights_may_be_deleted(saved, tmp_path):
    model = shutil.copytree(saved / "model", tmp_path / "model")
    (model / "model.safetensors").unlink()
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    run = resumed(saved, f"model={model}")
    assert run.fingerprints == run.saved_fingerprints


def other_weights(saved, folder):
    model = shutil.copytree(saved / "model", folder / "model")
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\1\1")
    return f"model={model}"


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ("model", other_weights),
        ("model", lambda saved, folder: f"load={folder}"),
        ("model", lambda saved, folder: "model_overrides.rms_norm_eps=0.1"),
        ("reward", lambda saved, folder: "reward=exact"),
        ("data", lambda saved, folder: write_prompts(folder / "p.jsonl", [1, 0, 2, 3, 4])),
        ("data", lambda saved, folder: write_prompts(folder / "p.jsonl", range(5), hint=2)),
        ("data", lambda saved, folder: "data.label_column=hint"),
        ("data", lambda saved, folder: "rollout.chat_template=false"),
    ],
)
def test_a_change_must_be_asked_for_by_name(saved, tmp_path, change, setting):
    written = setting(saved, tmp_path)
    with pytest.raises(InputError, match=f"--change-{change}"):
        resumed(saved, written, changes={"recipe", "model", "reward", "data"} - {change})
    assert resumed(saved, written, changes=[change]).saved


def drawn(out):
    lines = map(json.loads, (out / "transcripts.jsonl").read_text().splitlines())
    return [int(line["label"]) for line in lines][::2]


PAIRS = ("rollout.samples_per_prompt=2", "tracking.transcripts=999", "scoring.workers=0", "recipe=bf16")


def test_new_data_begins_with_a_whole_pass(tmp_path):
    train(tmp_path / "run", *PAIRS, "steps=1", write_prompts(tmp_path / "p.jsonl", range(5)))
    settings = (*PAIRS, write_prompts(tmp_path / "p.jsonl", range(10, 16)), "steps=4")
    train(tmp_path / "run", *settings, resume=True, changes=["data"])
    assert sorted(drawn(tmp_path / "run")[2:]) == list(range(10, 16))
    assert prepare(tmp_path / "run", *settings, resume=True).saved


def test_dynamic_sampling_ahead_of_the_trainer_repeats_and_skips_no_prompt(tmp_path):
    settings = (
        *PAIRS,
        write_prompts(tmp_path / "p.jsonl", range(200)),
        "reward=few-differ",
        "steps=4",
    )
    settings += ("rollout.dynamic_sampling=true", "asynchronous.max_staleness=2")
    step = loop.Loop.step

    def fail_in_second(self):
        if self.progress.steps == 1:
            raise RunError("Interrupted.")
        return step(self)

    with patch.object(loop.Loop, "step", fail_in_second), pytest.raises(RunError, match="Step 1 is saved"):
        train(tmp_path / "run", *settings)
    assert metrics_in(tmp_path / "run")[0]["sampled_groups"] > 2
    train(tmp_path / "run", *settings, resume=True)
    labels, task = drawn(tmp_path / "run"), prepare(tmp_path / "unused", *settings).task
    assert sorted(labels) == sorted(int(one.label) for one in islice(map(task.problem, count()), len(labels)))


def test_launch_keeps_what_the_job_s_earlier_command_set(tmp_path):
    first = [
        "optimizer.lr=0.002",
        "job.doctor=false",
        "job.trainer_env.MINE=1",
        "optimizer.micro_batch_tokens=64",
    ]
    job = plan_job("tiny", "local", recipe="bf16", overrides=first, out=tmp_path)
    for path, text in job.files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    again = plan_job("tiny", "local", overrides=["steps=99"], out=tmp_path, resume=True)
    assert again.roles == job.roles and again.notices[0] == "Changing steps from 40 to 99."
    assert again.files[job.folder.settings] == job.files[job.folder.settings].replace(
        "steps: 40", "steps: 99"
    )


@pytest.mark.parametrize("ending", ["last step", "engine's error"])
def test_a_diverged_state_is_never_saved(saved, tmp_path, ending):
    out = shutil.copytree(saved / "run", tmp_path / "run")
    steps = 2 if ending == "last step" else 3
    config = load_run_config(out / "run.yaml", [f"steps={steps}", "optimizer.lr=1e30", "checkpoints.keep=1"])
    generate = BuiltInSampler.generate

    def as_a_server(*arguments):  # which cannot tell why its logits are NaN
        if len(metrics_in(out)) == 2:
            raise RunError("The server failed.")
        return generate(*arguments)

    with patch.object(BuiltInSampler, "generate", as_a_server), pytest.raises(RunError, match="has diverged"):
        loop.train(prepare_run(config, out, resume=True))
    assert [path.name for path in out.glob("checkpoints/iter_*")] == ["iter_0000001"]


@pytest.mark.parametrize(
    ("settings", "steps", "cause"),
    [
        (
            ["objective.mask_truncated=true", "rollout.max_new_tokens=1", "reward=in-turn"],
            2,
            "mask_truncated",
        ),
        (
            [
                "objective.importance_mode=mask",
                "objective.importance_floor=0.9999999",
                "objective.importance_cap=1",
                "objective.importance_level=sequence",
                "steps=9",
            ],
            "[3-9]",  # a response can have the same probability on both sides by chance
            "importance_mode",
        ),
        (["reward=exact", "steps=9", "prompts=configs/prompts/arithmetic.jsonl"], 3, "the same reward"),
    ],
)
def test_a_run_without_a_gradient_stops_and_says_why(tmp_path, settings, steps, cause):
    with pytest.raises(RunError, match=f"(?s){cause}.*Step {steps} is saved"):
        train(tmp_path, *PAIRS, "optimizer.max_idle_steps=3", *settings)
