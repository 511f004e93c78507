"""Every spelling of a file or folder of prompts gives the same rows, or a refusal with its cause."""

import bz2
import gzip
import json
import lzma
from decimal import Decimal

import pyarrow
import pytest
from pyarrow import parquet

from megatron_nvfp4 import InputError
from megatron_nvfp4.tasks import rows
from megatron_nvfp4.tasks.prompts import Data, read_prompts

QUESTION = [{"role": "user", "content": "Name it, please."}]
ROW = {"prompt": "Name it, please.", "label": "0.50"}
LINE = json.dumps(ROW).encode()


def read(path, content=None, **settings):
    if content is not None:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(prompt.messages, prompt.label) for prompt in read_prompts(path, Data(**settings))]


SPELLINGS = {
    "a.jsonl.gz": gzip.compress(LINE),
    "no-suffix": gzip.compress(LINE),
    "a.jsonl.bz2": bz2.compress(LINE),
    "a.jsonl.xz": lzma.compress(LINE),
    "a.jsonl.zst": pyarrow.compress(LINE, "zstd", asbytes=True),
    "array.json": json.dumps([ROW], indent=2),
    "indented.jsonl": json.dumps(ROW, indent=2),
    "a.csv": 'prompt,label\r\n"Name it, please.",0.50\r\n,\r\n',
    "semicolons.csv": "LABEL;Prompt\n0.50;Name it, please.",
    "a.tsv.gz": gzip.compress(b"prompt\tlabel\nName it, please.\t0.50\n"),
    "as-json.jsonl": json.dumps(ROW | {"prompt": json.dumps(QUESTION)}),
    "as-python.jsonl": json.dumps(ROW | {"prompt": repr(QUESTION)}),
    "parts.jsonl": json.dumps(
        ROW | {"prompt": [{"role": "user", "content": [{"type": "text", "text": ROW["prompt"]}]}]}
    ),
    "no-media.jsonl": json.dumps(ROW | {"images": [], "video": None, "docker_image": "python:3.12"}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_a_file(tmp_path, name):
    assert read(tmp_path / name, SPELLINGS[name]) == [(QUESTION, "0.50")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.jsonl.gz", gzip.compress(LINE)[:-12], "Cannot unpack"),
        ("a.zip", b"PK\x03\x04\xff", "ZIP archive"),
        ("twice.jsonl", '{"prompt": "a", "label": 1, "label": 2}', "'label' has two values"),
        ("ragged.csv", "prompt,label\nName it, please.,3", "ragged.csv:2: .* 3 cells"),
        ("twice.csv", "prompt,label,label\na,1,2", "same name"),
    ],
)
def test_an_unclear_file_is_refused(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prompt": [*QUESTION, {"role": "assistant", "content": "0.5"}]}, "last message is the assistant's"),
        ({"prompt": [*QUESTION, {"role": "assistant", "tool_calls": [{"name": "f"}]}]}, "the assistant's"),
        (
            {"prompt": "[{'role': 'user', 'content': 'a'}\n {'role': 'user', 'content': 'b'}]"},
            "not valid JSON",
        ),
        ({"videos": ["clip.mp4"]}, "'videos' stands for an image"),
        ({"scan": {"bytes": "abc", "path": None}}, "'scan' stands for an image"),
        ({"prompt": "<image>\nWhat is it?"}, "<image> stands for an image"),
        ({"prompt": [QUESTION[0] | {"images": ["a.png"]}]}, "'images' stands for an image"),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "'image_url' stands for an image",
        ),
    ],
)
def test_a_row_that_the_model_would_not_see_as_meant_is_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.jsonl", json.dumps(ROW | changes))


@pytest.mark.parametrize(
    ("column", "label"),
    [
        (pyarrow.array([0.1], pyarrow.float32()), "0.1"),
        (pyarrow.array([Decimal("0.00000010")]), "0.00000010"),
        (pyarrow.array([b"007"]), "007"),
        (pyarrow.array([2**63 - 1]), "9223372036854775807"),
    ],
)
def test_a_parquet_label_keeps_its_value_beside_a_time_out_of_range(tmp_path, column, label):
    times = pyarrow.array([[{"at": 10**13}]], pyarrow.list_(pyarrow.struct({"at": pyarrow.timestamp("s")})))
    truth = pyarrow.StructArray.from_arrays([column], ["ground_truth"])
    table = pyarrow.table({"prompt": [QUESTION], "reward_model": truth, "log": times})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [(QUESTION, label)]


@pytest.mark.parametrize("nested", [False, True])
def test_a_repeated_text_counts_each_time_towards_the_limit(tmp_path, nested):
    texts = pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * 50_000, pyarrow.int8()), ["a" * 100_000])
    if nested:
        messages = pyarrow.StructArray.from_arrays([texts], ["content"])
        texts = pyarrow.ListArray.from_arrays([0, len(messages)], messages)
    path = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.table({"prompt": texts}), path, store_schema=False, write_statistics=False)
    assert path.stat().st_size < 20_000
    with pytest.raises(InputError, match="4 GiB unpacked"):
        read(path)


def test_a_compressed_file_is_unpacked_only_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="larger than the limit"):
        read(tmp_path / "a.jsonl.gz", gzip.compress(b" " * 2**24))


@pytest.fixture
def folder_of(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def write(*names):
        for name in names:
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"prompt": "p", "label": name}))
        return tmp_path / "data"

    return write


@pytest.mark.parametrize(
    "names",
    [
        ("sums.jsonl", "test.jsonl"),
        ("validation.jsonl",),
        ("TrainData.jsonl", "TestData.jsonl"),
        ("sums.jsonl", "held_out.jsonl"),
        ("learn/0.jsonl", "valset/0.jsonl"),
    ],
)
def test_held_out_files_are_not_trained_on(folder_of, names):
    with pytest.raises(InputError, match=r"not for training|looks like test data"):
        read(folder_of(*names))


def test_files_of_one_split_are_joined(folder_of):
    names = ("contest.jsonl", "intervals.jsonl")
    assert tuple(label for _, label in read(folder_of(*names))) == names


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", "prompt,label\np,2.50\np,010\n"),
        ("train.jsonl", '{"prompt": "p", "label": 2.50}\n{"prompt": "p", "label": "010"}'),
    ],
)
def test_a_folder_s_labels_stay_as_written(folder_of, name, text):
    folder = folder_of(name)
    (folder / name).write_text(text)
    assert [label for _, label in read(folder)] == ["2.50", "010"]


def test_a_data_set_in_the_hub_s_cache_is_read_offline(tmp_path, monkeypatch, folder_of):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, revision = tmp_path / "hub/datasets--owner--name", "a" * 40
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    folder_of("train.jsonl", "test.jsonl").rename(repository / "snapshots" / revision)
    assert [label for _, label in read("hf://datasets/owner/name")] == ["train.jsonl"]
