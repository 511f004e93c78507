"""What reaches the model of a prompt, and where its responses end."""

import json

import pytest

from megatron_nvfp4 import InputError
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer, ModelTokenizer, end_tokens
from tests.support.data import save_letter_tokenizer
from tests.support.runs import prepare, train

TURNS = "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}<turn>bot:"


def tokenizer_with(folder, template, use_it=True):
    return ModelTokenizer(save_letter_tokenizer(folder, template), (), use_it)


def chat(*roles):
    return Prompt([{"role": role, "content": "1"} for role in roles], "1", "here")


def text(content, **options):
    return Prompt([{"role": "user", "content": content}], "1", "here", template_options=options, is_text=True)


@pytest.mark.parametrize(
    ("condition", "roles"),
    [
        ("m.role != 'tool'", ("user", "assistant", "tool")),
        ("m.role != 'system' or loop.first", ("user", "system", "user")),
        ("loop.last", ("user", "user")),
    ],
)
def test_a_message_that_the_template_drops_is_found_even_if_its_text_is_there(tmp_path, condition, roles):
    template = "{% for m in messages %}{% if " + condition + " %}{{ m.content }}{% endif %}{% endfor %}"
    tokenizer = tokenizer_with(tmp_path, template)
    assert tokenizer.spell(tokenizer.encode(chat("user")).tokens) == "1"
    with pytest.raises(InputError, match="leaves out message"):
        tokenizer.encode(chat(*roles))


def test_no_template_is_applied_twice(tmp_path):
    tokenizer = tokenizer_with(tmp_path, TURNS)
    once = tokenizer.encode(text("What does <end> mean?")).tokens
    rendered = tokenizer.spell(once)
    for again in (
        rendered,
        rendered.removeprefix("<begin>"),
        "[INST] Why? [/INST]",
        "Why?<end><turn>bot: <think>",
    ):
        with pytest.raises(InputError, match="has been applied to this prompt already"):
            tokenizer.encode(text(again))
    bare = tokenizer_with(tmp_path, TURNS, use_it=False)
    for written in (rendered, rendered.removeprefix("<begin>")):
        assert bare.encode(text(written)).tokens == once


def test_messages_need_a_template(tmp_path):
    without, turned_off = tokenizer_with(tmp_path, None), tokenizer_with(tmp_path, None, use_it=False)
    assert without.encode(text("1")) == turned_off.encode(chat("user"))
    with pytest.raises(InputError, match="has no chat template"):
        without.encode(chat("user"))
    for tokenizer in (turned_off, ByteTokenizer()):
        with pytest.raises(InputError, match="only a chat template can show"):
            tokenizer.encode(chat("system", "user"))


def test_only_a_thought_that_the_prompt_s_end_opens_counts(tmp_path):
    tokenizer = tokenizer_with(tmp_path, TURNS + "{% if ponder %}<think>\nWell,{% endif %}")
    assert tokenizer.encode(text("Why?", ponder=True)).in_thought
    assert not tokenizer.encode(text("Begin with <think>")).in_thought
    bare = tokenizer_with(tmp_path, TURNS, use_it=False)
    assert [bare.encode(text(one)).in_thought for one in ("A: <think>\n", "Use <think>. A:")] == [True, False]


def test_end_tokens_are_found_wherever_transformers_finds_them(tmp_path):
    assert end_tokens(tmp_path, {}, default=2) == {2}
    assert end_tokens(tmp_path, {"eos_token_id": None}, default=2) == set()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert end_tokens(tmp_path, {"eos_token_id": 4, "text_config": {"eos_token_id": [5, 6]}}, 2) == {
        4,
        5,
        6,
        7,
    }


OWN_CODE = """
from transformers import PreTrainedTokenizer

class Shifted(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(number): number + 1 for number in range(127)} | {"?": 0}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token) + 1
    def _convert_id_to_token(self, number): return chr(number - 1)
"""


@pytest.fixture
def model_and_prompts(tmp_path):
    config = read_model_config(load_run_config("tiny").model)
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 512}))
    (tmp_path / "p.jsonl").write_text('{"prompt": "ab", "label": 1}')
    return "recipe=bf16", f"model={tmp_path / 'config.json'}", f"prompts={tmp_path / 'p.jsonl'}"


def test_a_tokenizer_s_own_code_runs_only_if_it_is_allowed(tmp_path, monkeypatch, model_and_prompts):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "tiktoken.model").touch()
    (tmp_path / "shifted.py").write_text(OWN_CODE)
    settings = {"auto_map": {"AutoTokenizer": ["shifted.Shifted", None]}, "tokenizer_class": "Shifted"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="trust_remote_code=true"):
        prepare(tmp_path / "run", *model_and_prompts)
    assert not (tmp_path / "modules").exists()
    assert prepare(tmp_path / "run", *model_and_prompts, "trust_remote_code=true").task.problem(0).tokens == [
        98,
        99,
    ]


def test_trained_weights_get_bytes_only_on_request(tmp_path, model_and_prompts):
    train(tmp_path / "first", *model_and_prompts, "steps=1")
    settings = (*model_and_prompts, f"load={tmp_path / 'first'}")
    with pytest.raises(InputError, match="has no tokenizer"):
        prepare(tmp_path / "run", *settings)
    assert prepare(tmp_path / "run", *settings, "byte_tokens=true").task.problem(0).tokens == [97, 98]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    with pytest.raises(InputError, match="lacks its vocabulary"):
        prepare(tmp_path / "run", *settings)
