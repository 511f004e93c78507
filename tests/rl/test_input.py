"""Prompts, rewards and run configs; and bad input, which must exit 2 before torch is loaded."""

import json
import subprocess
import sys

import pytest

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.cli import main
from megatron_nvfp4.files.bundled import shipped_configs
from megatron_nvfp4.rl import register_reward
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.prompts import read_prompts
from megatron_nvfp4.tasks.rewards import find_reward
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer
from tests.support.entry_points import offer

LINE = '{"prompt": "Two plus three?", "label": "5"}'


def prompts_in(folder, content):
    (folder / "prompts.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(folder / "prompts.jsonl")


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        f"\ufeff{LINE}\r\n",
        f"\n  \n{LINE}\n\n",
        LINE.encode("utf-16"),
        '{"label": 5, "prompt": "Two plus three?", "source": {"id": 1}}',
        '{"prompt": [{"content": "Two plus three?", "role": "user"}], "label": "5"}',
        '{"prompt": [{"content": "Two plus three?", "role": " User"}], "label": "5"}',
    ],
)
def test_spellings_of_one_prompt(tmp_path, content):
    [prompt] = prompts_in(tmp_path, content)
    assert (prompt.messages, prompt.label) == ([{"role": "user", "content": "Two plus three?"}], "5")


def test_a_unicode_line_separator_stays_inside_its_prompt(tmp_path):
    [prompt] = prompts_in(tmp_path, '{"prompt": "a\u2028b", "label": 0.10}')
    assert (prompt.messages[0]["content"], prompt.label) == ("a\u2028b", "0.10")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", "label": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('["a", "5"]', "not a JSON object"),
        ('{"prompt": "a", "answer": "5"}', "the key 'label' is missing"),
        ('{"prompt": "a", "label": null}', "'label' must be text or a number"),
        ('{"prompt": 7, "label": "5"}', "'prompt' must be text"),
        ('{"prompt": [{"role": "user"}], "label": "5"}', "'prompt' must be text"),
        ('{"prompt": [{"role": "usr", "content": "a"}], "label": "5"}', "Did you mean 'user'"),
        ('{"prompt": " ", "label": "5"}', "'prompt' is empty"),
        ('{"prompt": "\\ud800", "label": "5"}', "'prompt' holds half of a surrogate pair"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_line_is_named(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"prompts.jsonl:3: .*{cause}"):
        prompts_in(tmp_path, f"{LINE}\n\n{line}\n")


def test_each_pass_has_every_prompt_once_in_a_new_order(tmp_path):
    prompts = prompts_in(tmp_path, "\n".join(json.dumps({"prompt": "p", "label": n}) for n in range(20)))
    task = PromptsTask(prompts, ByteTokenizer(), seed=0, max_tokens=9, vocab_size=256)
    first, second = ([int(task.problem(start + n).label) for n in range(20)] for start in (0, 20))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


@pytest.mark.parametrize(
    ("response", "label", "score"),
    [
        ("The answer is 34.", "34", 1),
        ("So\nAnswer: \\boxed{0.5}", "\\frac{1}{2}", 1),
        ("3 + 4 is 7, so \\boxed{1,234}", "1234", 1),
        ("It costs \\boxed{18.9}", "\\$18.90", 1),
        ("\\boxed{0.00001}", "1e-05", 1),
        ("\\boxed{0.0001}", "1e-05", 0),
        ("The answer is 35.", "34", 0),
        ("", "34", 0),
    ],
)
def test_maths_answers(response, label, score):
    assert find_reward("math")(response, label) == score


def test_a_registered_reward_is_found_and_checked():
    register_reward("inverse-length")(
        lambda response, label: (len(response) and 1 / len(response)) or float("nan")
    )
    assert find_reward("inverse-length")("abcd", "") == 0.25
    with pytest.raises(RunError, match="must give a finite number"):
        find_reward("inverse-length")("", "")
    with pytest.raises(InputError, match="already registered"):
        register_reward("math")(len)


def test_a_package_offers_a_reward_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "team_rewards.py").write_text(
        "def short(response, label):\n    return len(response) <= len(label)"
    )
    offer(tmp_path, "megatron_nvfp4.rewards", "short", "team_rewards:short")
    monkeypatch.syspath_prepend(tmp_path)
    assert [find_reward("short")(response, "ab") for response in ("a", "abc")] == [1, 0]


@pytest.mark.parametrize("name", shipped_configs("runs"))
def test_shipped_configs_load(name):
    assert load_run_config(name).recipe


def test_options_win_over_overrides_and_those_over_the_file(tmp_path):
    (tmp_path / "mine.jsonl").touch()
    (tmp_path / "run.yml").write_text("extends: tiny\nprompts: mine.jsonl\nseed: 4\noptimizer: {lr: 1e-5}\n")
    config = load_run_config(tmp_path / "run.yml", ["seed=5", "recipe=mxfp8"], recipe="bf16")
    assert (config.seed, config.recipe, config.optimizer.lr) == (5, "bf16", 1e-5)
    assert config.optimizer.micro_batch_size == load_run_config("tiny").optimizer.micro_batch_size
    assert config.prompts == str(tmp_path / "mine.jsonl")


def test_a_real_model_with_prompts_does_not_get_the_demo_s_rate():
    assert load_run_config(None, recipe="bf16", model="m", prompts="p").optimizer.lr == 1e-6


BAD_INPUT = {
    "--recipe nvfp4-lr": "Did you mean 'nvfp4-rl'",
    "--set model_overrides.moe_intermediate_size=40": "width 40 is not a multiple of 16",
    "--prompts malformed.jsonl": "malformed.jsonl:2: this line is not valid JSON",
    "--prompts empty.jsonl": "empty.jsonl is empty",
    "--prompts absent.jsonl": "Cannot read absent.jsonl",
    "--out used": "used already exists",
    "--set rollout.temprature=1": "Did you mean 'temperature'",
    "--set rollout.temperature=0": "greater than 0",
    "--set reward=maths": "Did you mean 'math'",
    "--set parallel.expert=2": "start a multiple of 2 ranks",
    "--set optimizer.updates_per_step=7": "128 samples do not divide",
    "--set optimizer.trainable_layers=9": "the model has layers 0 to 3",
    "--set optimizer.name=sgd --set optimizer.distributed=true": "Adam only",
    "--set load=used": "holds no Megatron distributed checkpoint",
    "--resume": "Name it with --out",
    "tyni": "Did you mean 'tiny'",
}


@pytest.fixture
def bad_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "malformed.jsonl").write_text(f"{LINE}\nprompt,label\n")
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "notes.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    yield
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *BAD_INPUT.items(),
        ("qwen3-width --set model_overrides.num_hidden_layers=900", "Use more ranks"),
        ("--set model_overrides.hidden_act=gelu", "hidden_act 'gelu'"),
    ],
)
def test_bad_input_exits_2_with_its_cause(bad_files, capsys, arguments, cause):
    with pytest.raises(SystemExit) as stop:
        main(["train", *arguments.split()])
    assert stop.value.code == 2
    assert cause in capsys.readouterr().err


def test_bad_input_is_found_without_torch(bad_files):
    program = f"""
import contextlib, sys
from megatron_nvfp4.cli import main
for arguments in {list(BAD_INPUT)}:
    with contextlib.suppress(SystemExit):
        main(["train", *arguments.split()])
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def test_a_quoted_version_is_a_version(tmp_path):
    (tmp_path / "run.yaml").write_text('extends: tiny\nversion: "1"\n')
    assert load_run_config(tmp_path / "run.yaml") == load_run_config("tiny")
