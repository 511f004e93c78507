"""The generated task, which needs neither a prompts file nor a tokenizer."""

import random
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.settings import Section
from megatron_nvfp4.tasks.problems import Problem
from megatron_nvfp4.tasks.tokenizers import ByteTokenizer


class Sorting(Section):
    """The generated task, used when there is no prompts file."""

    digits: Annotated[int, Field(ge=2, le=1024)] = 4
    warmup_steps: NonNegativeInt = 0
    warmup_batch_size: PositiveInt = 64
    warmup_lr: PositiveFloat = 3e-3
    warmup_noise: Annotated[float, Field(ge=0, lt=1)] = 0.25


class SortingTask:
    """Sort some digits: `3141>` is answered by `1134`."""

    tokenizer = ByteTokenizer()

    def __init__(self, settings: Sorting, seed: int, vocab_size: int) -> None:
        if vocab_size <= ord(">"):
            raise InputError(
                f"The sorting task needs a vocabulary of {ord('>') + 1}; this model has {vocab_size}."
            )
        self.settings, self._seed, self.longest = settings, seed, settings.digits + 1

    def problem(self, number: int) -> Problem:
        return self._draw(random.Random(f"problem {self._seed} {number}"))

    def demonstration(self, number: int) -> tuple[list[int], list[int]]:
        """A prompt and a careless answer. The warm-up learns the mistakes too, and RL must remove them."""
        generator = random.Random(f"demonstration {self._seed} {number}")
        problem = self._draw(generator)
        answer = "".join(
            str(generator.randrange(10)) if generator.random() < self.settings.warmup_noise else digit
            for digit in problem.label
        )
        return problem.tokens, [*answer.encode(), *self.tokenizer.stop_tokens]

    def _draw(self, generator: random.Random) -> Problem:
        digits = "".join(generator.choices("0123456789", k=self.settings.digits))
        prompt, label = f"{digits}>", "".join(sorted(digits))
        return Problem(list(prompt.encode()), label, {"prompt": prompt, "label": label})
