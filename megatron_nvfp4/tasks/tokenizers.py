"""Text to tokens and back: the model's own tokenizer, or bytes for a model that has none."""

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


class ModelTokenizer:
    def __init__(self, folder: Path, config: dict[str, Any], chat_template: bool) -> None:
        self._tokenizer = load_tokenizer(folder)
        self._chat = chat_template and self._tokenizer.chat_template is not None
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
        from jinja2 import TemplateError

        if not self._chat:
            return self._tokenizer.encode(_plain_text(prompt))
        try:
            text = self._tokenizer.apply_chat_template(
                prompt.messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise InputError(
                f"{prompt.place}: the model's chat template refuses these messages: {error}"
            ) from None
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


Tokenizer = ByteTokenizer | ModelTokenizer


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"Cannot load the tokenizer in {folder}: {error}\nDownload it again.") from None


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


def _plain_text(prompt: Prompt) -> str:
    return "\n\n".join(message["content"] for message in prompt.messages)
