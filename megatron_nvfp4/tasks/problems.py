"""Where problems come from. A problem depends on the seed and its number alone, so a run resumes exactly."""

import logging
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.tokenizers import Encoded, Tokenizer

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    tokens: list[int]
    label: str
    row: dict[str, Any]
    in_thought: bool = False


@dataclass(frozen=True)
class Position:
    """Which problems the finished steps have used, by their numbers."""

    first_unused: int = 0
    used_ahead: frozenset[int] = frozenset()
    """A step's further rounds of dynamic sampling come after the batches of later steps."""

    def unused(self) -> Iterator[int]:
        return (number for number in count(self.first_unused) if number not in self.used_ahead)

    def after(self, numbers: Iterable[int]) -> "Position":
        used = self.used_ahead.union(numbers)
        first = next(Position(self.first_unused, used).unused())
        return Position(first, frozenset(number for number in used if number > first))

    def next_pass(self, length: int) -> "Position":
        end = max(self.used_ahead, default=self.first_unused - 1) + 1
        return Position(end + -end % length)


class PromptsTask:
    """A file's prompts, in a fresh order on each pass."""

    def __init__(
        self,
        prompts: list[Prompt],
        tokenizer: Tokenizer,
        seed: int,
        max_tokens: int,
        vocab_size: int,
        skip_long: bool = False,
    ) -> None:
        self.tokenizer, self._seed = tokenizer, seed
        kept: dict[Prompt, Problem] = {}
        encoded: dict[str, Encoded] = {}
        for prompt in dict.fromkeys(prompts):
            # Rows that repeat a prompt may still differ in an index.
            if (
                key := repr((prompt.messages, prompt.tools, prompt.template_options, prompt.is_text))
            ) not in encoded:
                encoded[key] = tokenizer.encode(prompt)
            tokens, in_thought = encoded[key]
            if skip_long and len(tokens) > max_tokens:
                continue
            if not 0 < len(tokens) <= max_tokens:
                raise InputError(
                    f"{prompt.place}: the prompt has {len(tokens):,} tokens, and 1 to {max_tokens:,} are "
                    "allowed. Raise rollout.max_prompt_tokens, or set data.skip_long_prompts=true."
                )
            if max(tokens) >= vocab_size:
                raise InputError(
                    f"{prompt.place}: token {max(tokens)} lies outside the model's vocabulary of "
                    f"{vocab_size}. Use the tokenizer that belongs to this model."
                )
            kept[prompt] = Problem(tokens, prompt.label, prompt.row, in_thought)
        if not kept:
            raise InputError(
                f"All prompts from {prompts[0].place} on are too long. Raise rollout.max_prompt_tokens."
            )
        self.problems = [kept[prompt] for prompt in prompts if prompt in kept]
        self.distinct_prompts = [tokens for tokens, _ in encoded.values() if len(tokens) <= max_tokens]
        self.longest = max(map(len, self.distinct_prompts))
        if skipped := len(prompts) - len(self.problems):
            _logger.warning(
                "Leaving out %d of %d prompts, which pass %d tokens.", skipped, len(prompts), max_tokens
            )

    def problem(self, number: int) -> Problem:
        epoch, place = divmod(number, len(self.problems))
        return self.problems[_shuffled(len(self.problems), self._seed, epoch)[place]]


@lru_cache(maxsize=2)
def _shuffled(length: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"order {seed} {epoch}").sample(range(length), length)
