"""Has the sampler work ahead of the trainer, on batches that come back in the order they were asked for."""

from collections import deque
from dataclasses import dataclass
from itertools import batched, islice

from megatron_nvfp4.rl.sampling import Order, Outcome, ScoredSampler
from megatron_nvfp4.rl.setup.config import Rollout
from megatron_nvfp4.tasks.problems import Position, PromptsTask
from megatron_nvfp4.tasks.sorting import SortingTask


@dataclass(frozen=True)
class Weights:
    """Which weights the sampler holds: the sync's version, and the RL steps that the trainer had taken."""

    version: int
    steps: int


@dataclass(frozen=True)
class Rollouts:
    """A whole step's samples, group after group. Every rank holds all of them."""

    outcomes: list[Outcome]
    """Those to learn from."""
    drawn: list[Outcome]
    """With the groups that dynamic sampling left out."""
    weights: Weights
    problems: list[int]
    """The numbers of all that were drawn."""
    seconds: float


class RolloutQueue:
    """All ranks must call this together."""

    def __init__(
        self, sampler: ScoredSampler, task: PromptsTask | SortingTask, settings: Rollout, position: Position
    ) -> None:
        self._sampler, self._task, self._settings = sampler, task, settings
        self._unused = position.unused()
        self._orders: deque[tuple[list[int], Order, Weights]] = deque()
        self._finished: deque[Rollouts] = deque()

    def __len__(self) -> int:
        return len(self._finished) + len(self._orders)

    @property
    def waited_seconds(self) -> float:
        return self._sampler.waited_seconds

    def order(self, weights: Weights) -> None:
        """Asks for the next batch. The sampler's weights must stay as they are until it is drawn."""
        self._orders.append((*self._order_next_problems(weights), weights))

    def wait_until_idle(self) -> None:
        """Until no rank's sampler is at work, since one rank's sync reaches the servers of all."""
        while self._orders and self._settings.dynamic_sampling:  # further rounds need these weights
            self._finished.append(self._finish(*self._orders.popleft()))
        for _, order, _ in self._orders:
            self._sampler.wait(order)

    def take(self) -> Rollouts:
        """The oldest batch."""
        return self._finished.popleft() if self._finished else self._finish(*self._orders.popleft())

    def _finish(self, numbers: list[int], order: Order, weights: Weights) -> Rollouts:
        """Dynamic sampling draws more groups until enough of them have rewards that differ."""
        settings = self._settings
        drawn: list[Outcome] = []
        seconds = 0.0
        for rounds in range(1, settings.max_sampling_rounds + 1):
            outcomes, taken = self._sampler.collect(order)
            kept = drawn = [*drawn, *outcomes]
            seconds += taken
            if not settings.dynamic_sampling:
                break
            groups = sorted(batched(drawn, settings.samples_per_prompt), key=_has_signal, reverse=True)
            kept = [outcome for group in groups[: settings.prompts_per_step] for outcome in group]
            if _has_signal(groups[settings.prompts_per_step - 1]) or rounds == settings.max_sampling_rounds:
                break
            more, order = self._order_next_problems(weights)
            numbers = numbers + more
        return Rollouts(kept, drawn, weights, numbers, seconds)

    def _order_next_problems(self, weights: Weights) -> tuple[list[int], Order]:
        settings = self._settings
        numbers = list(islice(self._unused, settings.prompts_per_step))
        problems = {str(number): self._task.problem(number) for number in numbers}
        sampling = settings.sampling(self._task.tokenizer.stop_tokens)
        return numbers, self._sampler.order(problems, settings.samples_per_prompt, sampling, weights.version)


def _has_signal(group: tuple[Outcome, ...]) -> bool:
    return len({outcome.reward for outcome in group} - {None}) > 1
