"""Text to tokens and back: the model's own tokenizer, or bytes for a model that has none."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.text import read_json_object
from megatron_nvfp4.tasks.prompts import Prompt

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class ByteTokenizer:
    """A token is a byte, and byte 0 ends a response."""

    stop_tokens = frozenset({0})

    def encode(self, prompt: Prompt) -> list[int]:
        return list(_plain_text(prompt).encode())

    def decode(self, tokens: list[int]) -> str:
        return bytes(min(token, 255) for token in tokens if token).decode(errors="replace")

    spell = decode


class ModelTokenizer:
    def __init__(
        self, folder: Path, config: dict[str, Any], chat_template: bool, options: dict[str, Any] | None = None
    ) -> None:
        self._tokenizer, self._options = load_tokenizer(folder), options or {}
        self._chat = chat_template and self._tokenizer.chat_template is not None
        self._require_known(self._options, "rollout.template_options")
        # A reward must see where a thought ends, even if the tokenizer calls that marker special.
        added = self._tokenizer.added_tokens_decoder
        special = {*self._tokenizer.all_special_ids, *(number for number in added if added[number].special)}
        self._hidden = {number for number in special if "think" not in self.spell([number]).lower()}
        generation = folder / "generation_config.json"
        named = [
            self._tokenizer.eos_token_id,
            config.get("eos_token_id"),
            read_json_object(generation).get("eos_token_id") if generation.exists() else None,
        ]
        self.stop_tokens = frozenset(
            token for ids in named for token in (ids if isinstance(ids, list) else [ids]) if token is not None
        )

    def encode(self, prompt: Prompt) -> list[int]:
        if not self._chat:
            return self._tokenizer.encode(_plain_text(prompt))
        self._require_known(prompt.template_options, prompt.place)
        text = self._render(prompt)
        for name, without in _without_tools(prompt).items():
            with suppress(_Refusal):
                if self._render(without) == text:
                    raise InputError(
                        f"{prompt.place}: the model's chat template leaves out the row's {name}. Remove "
                        "them, or use a model whose template knows tools."
                    )
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.spell([token for token in tokens if token not in self._hidden])

    def spell(self, tokens: list[int]) -> str:
        """With the special tokens."""
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _render(self, prompt: Prompt) -> str:
        from jinja2 import TemplateError

        options = self._options | prompt.template_options
        try:
            return self._tokenizer.apply_chat_template(
                prompt.messages, tools=prompt.tools, add_generation_prompt=True, tokenize=False, **options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise _Refusal(f"{prompt.place}: the model's chat template refuses this row: {error}") from None

    def _require_known(self, options: dict[str, Any], place: str) -> None:
        template = str(self._tokenizer.chat_template) if self._chat else ""
        for name in options:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                raise InputError(f"{place}: no chat template in use reads the option '{name}'. Remove it.")


class _Refusal(InputError):
    pass


Tokenizer = ByteTokenizer | ModelTokenizer


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"Cannot load the tokenizer in {folder}: {error}\nDownload it again.") from None


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


def _without_tools(prompt: Prompt) -> dict[str, Prompt]:
    """The prompt without each of the two that it has."""
    variants = {"tools": replace(prompt, tools=None)} if prompt.tools else {}
    if any("tool_calls" in message for message in prompt.messages):
        plain = [{key: one[key] for key in one if key != "tool_calls"} for one in prompt.messages]
        variants["tool_calls"] = replace(prompt, messages=plain)
    return variants


def _plain_text(prompt: Prompt) -> str:
    if lost := [*_without_tools(prompt), *prompt.template_options]:
        raise InputError(
            f"{prompt.place}: the row has {lost[0]}, which only a chat template can show, and none is in "
            "use. Remove them, or use a model with a template and rollout.chat_template=true."
        )
    return "\n\n".join(message["content"] for message in prompt.messages)
