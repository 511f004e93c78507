"""Text to tokens and back: the model's own tokenizer, or bytes for a model that has none."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import read_json_object
from megatron_nvfp4.tasks.chat_template import ChatTemplate, without_tools
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.thoughts import ends_with_opening

# transformers reads these by itself. The others may need the model's own code.
_STANDARD_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_OTHER_FILES = ("tokenizer_config.json", "*tiktoken*", "tekken.json", "vocab.txt", "spiece.model")


class Encoded(NamedTuple):
    tokens: list[int]
    in_thought: bool
    """Whether the response starts inside a thought."""


class ByteTokenizer:
    """A token is a byte, and byte 0 ends a response."""

    stop_tokens = frozenset({0})

    def encode(self, prompt: Prompt) -> Encoded:
        text = _plain_text(prompt)
        return Encoded(list(text.encode()), ends_with_opening(text))

    def decode(self, tokens: list[int]) -> str:
        return bytes(min(token, 255) for token in tokens if token).decode(errors="replace")

    spell = decode


class ModelTokenizer:
    def __init__(
        self,
        folder: Path,
        end_tokens: Iterable[int],
        chat_template: bool,
        options: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self._tokenizer, self._wants_template = load_tokenizer(folder, trust_remote_code), chat_template
        self._template = None
        if chat_template and self._tokenizer.chat_template:
            self._template = ChatTemplate(self._tokenizer, options or {})
        elif options:
            raise InputError("rollout.template_options is set, but no chat template is in use. Remove it.")
        # A reward must see where a thought ends, even if the tokenizer calls that marker special.
        added = self._tokenizer.added_tokens_decoder
        special = {*self._tokenizer.all_special_ids, *(number for number in added if added[number].special)}
        self._hidden = {number for number in special if "think" not in self.spell([number]).lower()}
        self.stop_tokens = frozenset({*end_tokens, self._tokenizer.eos_token_id} - {None})

    def encode(self, prompt: Prompt) -> Encoded:
        if self._template:
            text, in_thought = self._template.render(prompt)
            return Encoded(self._bare_tokens(text), in_thought)
        if self._wants_template and not prompt.is_text:
            raise InputError(
                f"{prompt.place}: the prompt is a list of messages, and the model has no chat template. Save "
                "a chat_template.jinja beside it. To send one user message as bare text, set "
                "rollout.chat_template=false."
            )
        tokens, opening = self._bare_tokens(text := _plain_text(prompt)), self._opening
        return Encoded(
            tokens if tokens[: len(opening)] == opening else opening + tokens, ends_with_opening(text)
        )

    def decode(self, tokens: list[int]) -> str:
        return self.spell([token for token in tokens if token not in self._hidden])

    def spell(self, tokens: list[int]) -> str:
        """With the special tokens."""
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _bare_tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after one would end the prompt's turn."""
        whole = self._tokenizer("a")["input_ids"]
        return whole[: next(map(whole.index, self._bare_tokens("a")), 0)]


Tokenizer = ByteTokenizer | ModelTokenizer


def end_tokens(folder: Path, config: dict[str, Any], default: Any = None) -> set[int]:
    """Wherever the model's files name them; or else `default`, that of transformers' class for the config."""
    generation = folder / "generation_config.json"
    places = [
        config,
        config.get("text_config"),
        read_json_object(generation) if generation.exists() else None,
    ]
    named = [place["eos_token_id"] for place in places if place and "eos_token_id" in place] or [default]
    return {
        token for ids in named for token in (ids if isinstance(ids, list) else [ids]) if token is not None
    }


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    settings = folder / "tokenizer_config.json"
    remedy = "Download it again, and install any package that it names."
    if not trust_remote_code and settings.exists() and read_json_object(settings).get("auto_map"):
        remedy = (
            f"The tokenizer in {folder} is code that comes with the model. If you trust that code, let "
            "`train` run it with --set trust_remote_code=true."
        )
        if not any((folder / name).exists() for name in _STANDARD_FILES):
            raise InputError(remedy)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"Cannot load the tokenizer in {folder}: {error}\n{remedy}") from None
    # Without its vocabulary's file, transformers builds one that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"The tokenizer in {folder} lacks its vocabulary, such as tokenizer.json. {remedy}")
    return tokenizer


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted({file for name in (*_STANDARD_FILES, *_OTHER_FILES) for file in folder.glob(name)})


def has_tokenizer(folder: Path) -> bool:
    return bool(tokenizer_files(folder))


def _plain_text(prompt: Prompt) -> str:
    lost = [*without_tools(prompt), *prompt.template_options]
    if lost or [message["role"] for message in prompt.messages] != ["user"]:
        raise InputError(
            f"{prompt.place}: the row has {lost[0] if lost else 'messages with roles'}, which only a chat "
            "template can show, and none is in use. Write the prompt as one text, or use a model with a "
            "template and rollout.chat_template=true."
        )
    return prompt.messages[0]["content"]
