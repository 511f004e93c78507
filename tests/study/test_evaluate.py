"""`evaluate` scores a model, a run and an export as the run's own evaluations do."""

import json

import pytest

from megatron_nvfp4.cli import main
from megatron_nvfp4.rl.sampling import Outcome
from megatron_nvfp4.sampler.types import Sample
from megatron_nvfp4.study.evaluate.summary import summarize, table
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.tasks.reward_pool import Failure
from megatron_nvfp4.tasks.rewards import Score, register_reward
from tests.support.models import save_hugging_face_model
from tests.support.runs import train

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

register_reward("sum-of-bytes")(
    lambda response, label: sum(response.encode())
)  # tells any two responses apart
SETTINGS = ("reward=sum-of-bytes", "rollout.max_new_tokens=5", "evaluation.samples_per_prompt=8")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    model = save_hugging_face_model(folder / "model", "qwen2_moe", vocab_size=256)
    (folder / "p.jsonl").write_text("\n".join(json.dumps({"prompt": f"{n}?", "label": n}) for n in range(6)))
    data = (f"prompts={folder / 'p.jsonl'}", f"evaluation.prompts={folder / 'p.jsonl'}", "evaluation.every=1")
    settings = (f"model={model}", "recipe=nvfp4-rl", "byte_tokens=true", "steps=1", "optimizer.lr=0.01")
    train(folder / "run", *settings, *SETTINGS, *data)
    export_checkpoint(folder / "run", folder / "export")
    return folder


def evaluate(capsys, *words, code=0):
    with pytest.raises(SystemExit, match=f"^{code}$"):
        main(["evaluate", *map(str, words), "--json"])
    said = capsys.readouterr()
    return said.err if code else json.loads(said.out)["recipes"]


def test_a_model_a_run_and_an_export_score_as_in_the_run(folder, capsys):
    line = json.loads((folder / "run/metrics.jsonl").read_text())
    asked = ("--prompts", folder / "p.jsonl", *(f"--set={setting}" for setting in SETTINGS))
    model = evaluate(capsys, folder / "model", *asked, "--recipe", "nvfp4-rl")["nvfp4-rl"]
    run, export = evaluate(capsys, folder / "run"), evaluate(capsys, folder / "export", *asked)
    assert model["reward"] == pytest.approx(line["eval_start_reward"], rel=1e-12)
    assert run["nvfp4-rl"]["reward"] == pytest.approx(line["eval_reward"], rel=1e-12)
    assert export["nvfp4-rl"].items() <= run["nvfp4-rl"].items()
    assert len({model["reward"], run["nvfp4-rl"]["reward"], run["bf16"]["reward"]}) == 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("export --prompts p.jsonl --recipe bf16", "name the model or the run that it was exported from"),
        ("model", "Name them with --prompts"),
        ("run --set recipe=mxfp8", "Give it as --recipe"),
        ("run --set engine.kind=sglang --set engine.urls=[http://127.0.0.1:9]", "computes one recipe"),
    ],
)
def test_what_would_score_something_else_is_refused(folder, capsys, monkeypatch, words, cause):
    monkeypatch.chdir(folder)
    assert cause in evaluate(capsys, *words.split(), code=2)


def test_standard_errors_count_each_prompt_once():
    def outcomes(*rewards):
        scores = [Failure("") if reward is None else Score(reward) for reward in rewards]
        return [Outcome(Sample([1], [2], [0.0], 0), "", False, score) for score in scores]

    report = summarize({"a": outcomes(0, 0, 1, 1), "b": outcomes(0, 1, 1, None)}, 2)
    assert table(report)[1:] == [
        ["a", "0.500 ± 0.500", "", "1.0", "0%"],
        ["b", "0.750 ± 0.250", "+0.250 ± 0.250", "1.0", "0%"],
    ]


def test_an_export_s_card_names_its_source_and_no_path(folder):
    card = (folder / "export/README.md").read_text()
    assert "come from `model`. They were trained up to RL step 1 under the recipe `nvfp4-rl`" in card
    assert "sglang.launch_server" in card and str(folder) not in card
