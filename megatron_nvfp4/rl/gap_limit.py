"""Ends a run whose servers have stopped computing what the trainer does."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from megatron_nvfp4.errors import Diverged

_FIRST_STEPS = 3
# In nats. A nearly uniform policy begins with almost no gap, which grows as the policy sharpens.
_LEAST_RISE = 0.2


class GapLimit:
    def __init__(self, growth: float | None, earlier: Iterable[dict[str, Any]]) -> None:
        """`earlier` has the metrics of the steps that a resumed run has taken."""
        self._growth = growth
        gaps = [line["quantization_gap"] for line in earlier if line.get("quantization_gap") is not None]
        self._first: list[float] = gaps[:_FIRST_STEPS]

    def check(self, metrics: dict[str, Any]) -> None:
        """The error is one after which nothing is saved, since this step has learned from those samples."""
        gap = metrics["quantization_gap"]
        if gap is None or self._growth is None:
            return
        if self._first and gap > max(self._growth * (usual := fmean(self._first)), usual + _LEAST_RISE):
            raise Diverged(
                f"Step {metrics['step']}: on the same weights, the servers' logprobs are {gap:.3g} nats from "
                f"the trainer's, against a gap of {usual:.3g} in the run's first steps. This step is not "
                "saved. Restart the servers and resume, or raise engine.max_gap_growth if you expect this."
            )
        if len(self._first) < _FIRST_STEPS:
            self._first.append(gap)
