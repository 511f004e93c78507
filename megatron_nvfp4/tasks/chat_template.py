"""Renders prompts with a model's chat template, and refuses those that it would not show as meant."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.thoughts import after_thinking, before_thinking

# How the common templates begin a turn, since a prompt may have been rendered for another model.
_TURN = re.compile(
    r"<\|(im_start|start|start_header_id|start_of_role)\|>(system|user|assistant)|<start_of_turn>(user|model)"
    r"|<[|\uff5c](im_)?(user|assistant)[|\uff5c]>|\[INST\].*\[/INST\]",
    re.IGNORECASE | re.DOTALL,
)
_MARK = "Qz7mark{}zQ"


class _Refusal(InputError):
    pass


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._checked: set[str] = set()
        self._require_known(options, "rollout.template_options")

    def render(self, prompt: Prompt) -> tuple[str, bool]:
        """The text, and whether the template leaves a thought open at its end."""
        self._require_known(prompt.template_options, prompt.place)
        self._refuse_rendered(prompt)
        text = self._render(prompt)
        self._require_every_message(prompt)
        for name, without in without_tools(prompt).items():
            with suppress(_Refusal):
                if self._render(without) == text:
                    raise InputError(
                        f"{prompt.place}: the model's chat template leaves out the row's {name}. Remove "
                        "them, or use a model whose template knows tools."
                    )
        # A message may itself speak of <think>, so only what follows the last one counts.
        in_thought = after_thinking(text) is None and (
            after_thinking(self._marked(prompt).rpartition(_MARK.format(len(prompt.messages) - 1))[2]) is None
        )
        return text, in_thought

    def _render(self, prompt: Prompt) -> str:
        from jinja2 import TemplateError

        options = self._options | prompt.template_options
        try:
            return self._tokenizer.apply_chat_template(
                prompt.messages, tools=prompt.tools, add_generation_prompt=True, tokenize=False, **options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise _Refusal(f"{prompt.place}: the model's chat template refuses this row: {error}") from None

    def _marked(self, prompt: Prompt) -> str:
        """With a mark of its own at the end of each message."""
        messages = [
            message | {"content": message["content"] + _MARK.format(number)}
            for number, message in enumerate(prompt.messages)
        ]
        return self._render(replace(prompt, messages=messages))

    def _require_every_message(self, prompt: Prompt) -> None:
        """Once for each sequence of roles."""
        turns = [(sorted(one), one["role"], bool(one["content"].strip())) for one in prompt.messages]
        if (shape := repr((turns, bool(prompt.tools), prompt.template_options))) in self._checked:
            return
        text = self._marked(prompt)
        for number, message in enumerate(prompt.messages):
            if message["content"].strip() and _MARK.format(number) not in text:
                raise InputError(
                    f"{prompt.place}: the model's chat template leaves out message {number + 1}, whose role "
                    f"is '{message['role']}'. Give it a role that the template knows, or join it to another."
                )
        self._checked.add(shape)

    def _refuse_rendered(self, prompt: Prompt) -> None:
        openings, closings = self._frame
        for message in prompt.messages:
            text = message["content"].strip()
            if (
                _TURN.search(text)
                or text.startswith(openings)
                or before_thinking(text).rstrip().endswith(closings)
            ):
                raise InputError(
                    f"{prompt.place}: a chat template has been applied to this prompt already, and the "
                    "model's would be applied again. Give the bare messages, or set "
                    "rollout.chat_template=false."
                )

    @cached_property
    def _frame(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """What a question begins with, and what it ends with, once this template has rendered it."""
        bos, before, after = self._tokenizer.bos_token or "", "", ""
        with suppress(_Refusal):
            question = Prompt([{"role": "user", "content": ""}], "", "")
            before, _, after = self._marked(question).partition(_MARK.format(0))
        closing = before_thinking(after).strip()
        # Alone, a plain word such as "Question:" may well be the user's own.
        special = tuple(map(str, self._tokenizer.added_tokens_decoder.values()))
        opening = before.removeprefix(bos).strip()
        openings = opening * opening.startswith(special), bos * (bos != "" and before.startswith(bos))
        return tuple(filter(None, openings)), (closing,) * (len(closing) > 2)

    def _require_known(self, options: dict[str, Any], place: str) -> None:
        for name in options:
            if not re.search(rf"\b{re.escape(name)}\b", str(self._tokenizer.chat_template)):
                raise InputError(f"{place}: no chat template in use reads the option '{name}'. Remove it.")


def without_tools(prompt: Prompt) -> dict[str, Prompt]:
    """The prompt without each of the two that it has."""
    variants = {"tools": replace(prompt, tools=None)} if prompt.tools else {}
    if any("tool_calls" in message for message in prompt.messages):
        plain = [{key: one[key] for key in one if key != "tool_calls"} for one in prompt.messages]
        variants["tool_calls"] = replace(prompt, messages=plain)
    return variants
