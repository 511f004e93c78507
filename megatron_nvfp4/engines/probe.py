"""Checks an engine that cannot prove its bytes by its logprobs of fixed tokens.

How far a sound engine is from the trainer depends on the model, so the limit comes from the run itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megatron_nvfp4.errors import RunError

type Logprobs = Sequence[Sequence[float | None]]
# Gaps are shares of the spread here. The mean of 256 tokens' noise varies by about a tenth of itself.
_MOST, _GROWTH, _MARGIN = 0.5, 1.5, 0.05


@dataclass(frozen=True)
class LogprobCheck:
    """`logprobs` has the trainer's for each token but a sequence's first."""

    sequences: list[list[int]]
    logprobs: list[list[float]]

    @property
    def spread(self) -> float:
        """The mean gap between two tokens' logprobs, which is about what an unrelated model would give."""
        return torch.pdist(torch.tensor(self.logprobs).view(-1, 1)).mean().item()

    def gap(self, logprobs: Logprobs, engine: str) -> float:
        """The mean absolute gap, in nats."""
        if [len(row) for row in logprobs] != [len(row) for row in self.logprobs]:
            raise RunError(f"{engine} did not return a logprob for each token of the probe. See its log.")
        theirs = [[torch.nan if value is None else value for value in row] for row in logprobs]
        return (torch.tensor(theirs) - torch.tensor(self.logprobs)).abs().mean().item()


class ProbeLimit:
    def __init__(self, engine: str, tolerance: float | None) -> None:
        """A `tolerance`, in nats, takes the place of the derived limit."""
        self._engine, self._tolerance, self._share = engine, tolerance, _MOST
        self.settled = tolerance is not None

    def note_start(self, probe: LogprobCheck, logprobs: Logprobs) -> None:
        """Of the weights that the engine loaded itself. An update must not leave it much further away."""
        self._follow(probe.gap(logprobs, self._engine), probe.spread)

    def require_close(self, probe: LogprobCheck, logprobs: Logprobs) -> float:
        gap = probe.gap(logprobs, self._engine)
        limit = self._share * probe.spread if self._tolerance is None else self._tolerance
        if not gap <= limit:
            raise RunError(
                f"After the update, the logprobs of {self._engine} are {gap:.3g} nats from the trainer's on "
                f"average; the limit is {limit:.3g}. Check its launch settings with `megatron-nvfp4 audit`."
            )
        if not self.settled:
            self._follow(gap, probe.spread)
            self.settled = True
        return gap

    def _follow(self, gap: float, spread: float) -> None:
        if gap < spread:  # also false for NaN
            self._share = min(_MOST, _GROWTH * gap / spread + _MARGIN)
