"""Where problems come from. A problem depends on the seed and its number alone, so a run resumes exactly."""

import random
from dataclasses import dataclass
from functools import lru_cache

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.tokenizers import Tokenizer


@dataclass(frozen=True)
class Problem:
    tokens: list[int]
    label: str


class PromptsTask:
    """A file's prompts, in a fresh order on each pass."""

    def __init__(
        self, prompts: list[Prompt], tokenizer: Tokenizer, seed: int, max_tokens: int, vocab_size: int
    ) -> None:
        self.tokenizer, self._seed = tokenizer, seed
        self._problems = [Problem(tokenizer.encode(prompt), prompt.label) for prompt in prompts]
        for prompt, problem in zip(prompts, self._problems, strict=True):
            if not 0 < len(problem.tokens) <= max_tokens:
                raise InputError(
                    f"{prompt.place}: the prompt has {len(problem.tokens):,} tokens, and 1 to {max_tokens:,} "
                    "are allowed. Change it, or raise rollout.max_prompt_tokens."
                )
            if max(problem.tokens) >= vocab_size:
                raise InputError(
                    f"{prompt.place}: token {max(problem.tokens)} lies outside the model's vocabulary of "
                    f"{vocab_size}. Use the tokenizer that belongs to this model."
                )

    def problem(self, number: int) -> Problem:
        epoch, place = divmod(number, len(self._problems))
        return self._problems[_shuffled(len(self._problems), self._seed, epoch)[place]]


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"order {seed} {epoch}").sample(range(count), count)
