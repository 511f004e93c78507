"""Prompts from Parquet and data sets, and what reaches the chat template."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from megatron_nvfp4 import InputError
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.prompts import Data, read_prompts
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer, ModelTokenizer
from tests.support.data import dapo_rows, save_letter_tokenizer, write_parquet

TOOLS = [{"name": "add", "parameters": {"most": 2}}, {"name": "now"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
WITH_TOOLS = {
    "prompt": [{"role": "user", "content": "Go"}, CALL, {"role": "tool", "content": "2"}],
    "label": "1",
    "tools": TOOLS,
}
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{% endfor %}"
    "{% if enable_thinking %}<think>{% endif %}"
)


def write_jsonl(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def pairs(prompts):
    return [(prompt.messages, prompt.label) for prompt in prompts]


def test_dapo_s_layout_needs_no_settings(tmp_path):
    rows = dapo_rows(3)
    expected = [(row["prompt"], row["reward_model"]["ground_truth"]) for row in rows]
    for path in (
        write_parquet(tmp_path / "no-suffix", rows * 2),
        write_jsonl(tmp_path / "a.jsonl", rows * 2),
    ):
        prompts = read_prompts(path)
        assert pairs(prompts) == expected * 2
        assert prompts[1].row == rows[1] and prompts[1] is prompts[4]


def test_columns_can_be_named(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [{"question": "Halve 1.", "key": {"value": 0.5}}])
    with pytest.raises(InputError, match=r"row 1: .*\['question', 'key'\].*prompt_column"):
        read_prompts(path)
    with pytest.raises(InputError, match="label_column"):
        read_prompts(path, Data(prompt_column="question"))
    [prompt] = read_prompts(path, Data(prompt_column="question", label_column="key.value"))
    assert pairs([prompt]) == [([{"role": "user", "content": "Halve 1."}], "0.5")]


@pytest.mark.parametrize("keep", [0, 4, 300])
def test_a_cut_parquet_file_is_named(tmp_path, keep):
    path = write_parquet(tmp_path / "a.parquet", dapo_rows(3))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"a\.parquet is no readable Parquet"):
        read_prompts(path)


def test_a_small_file_of_too_many_rows_is_refused(tmp_path):
    parquet.write_table(pyarrow.table({"prompt": pyarrow.nulls(6_000_000)}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="limit of 5,000,000 rows"):
        read_prompts(tmp_path / "a.parquet")


@pytest.mark.long
def test_a_data_set_gives_training_and_evaluation_their_own_splits(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "files").mkdir()
    for split, count in (("train", 3), ("test", 2)):
        write_parquet(tmp_path / "files" / f"{split}.parquet", dapo_rows(count))
    datasets.load_dataset(str(tmp_path / "files")).save_to_disk(tmp_path / "saved")
    for folder in (tmp_path / "files", tmp_path / "saved"):
        config = load_run_config("tiny", [f"prompts={folder}", f"evaluation.prompts={folder}"])
        assert (len(config.read_prompts()), len(config.read_held_out_prompts())) == (3, 2)
        with pytest.raises(InputError, match="Did you mean 'test'"):
            read_prompts(folder, Data(split="tests"))
    with pytest.raises(InputError, match="Cannot load the data set hf://datasets/owner/name"):
        read_prompts("hf://datasets/owner/name")


def test_long_prompts_are_refused_or_left_out(tmp_path, caplog):
    prompts = read_prompts(write_jsonl(tmp_path / "a", [{"prompt": "a" * n, "label": n} for n in (3, 9)]))
    with pytest.raises(InputError, match="a:2: the prompt has 9 tokens"):
        PromptsTask(prompts, ByteTokenizer(), 0, 5, 256)
    assert [one.label for one in PromptsTask(prompts, ByteTokenizer(), 0, 5, 256, True).problems] == ["3"]
    assert "1 of 2 prompts" in caplog.text


def tokenizer_with(folder, template, **options):
    return ModelTokenizer(save_letter_tokenizer(folder, template), (), True, options)


def test_tools_calls_and_options_reach_the_template(tmp_path):
    tokenizer = tokenizer_with(tmp_path, TEMPLATE, enable_thinking=True)
    expected = f"{json.dumps(TOOLS)}Go{json.dumps(CALL['tool_calls'])}2<think>"
    as_text = WITH_TOOLS | {"tools": json.dumps(TOOLS)}
    for path in (write_parquet(tmp_path / "a", [WITH_TOOLS]), write_jsonl(tmp_path / "b", [as_text])):
        tokens = tokenizer.encode(read_prompts(path)[0]).tokens
        assert tokenizer.decode([*tokens, *tokenizer.stop_tokens]) == expected
    row = WITH_TOOLS | {"chat_template_kwargs": {"enable_thinking": False}}
    assert "<think>" not in tokenizer.spell(
        tokenizer.encode(*read_prompts(write_jsonl(tmp_path / "c", [row]))).tokens
    )


def test_nothing_is_dropped_in_silence(tmp_path):
    [prompt] = read_prompts(write_jsonl(tmp_path / "a", [WITH_TOOLS]))
    plain = "{% for m in messages %}{{ m.content }}{% endfor %}"
    for template, lost in ((plain, "tools"), ("{{ tools }}" + plain, "tool_calls")):
        with pytest.raises(InputError, match=f"leaves out the row's {lost}"):
            tokenizer_with(tmp_path, template).encode(prompt)
    with pytest.raises(InputError, match="only a chat template can show"):
        ByteTokenizer().encode(prompt)
    with pytest.raises(InputError, match="reads the option 'enable_thinkin'"):
        tokenizer_with(tmp_path, TEMPLATE, enable_thinkin=False)
