"""Ends a run in which nothing produces a gradient, and says why."""

from statistics import fmean
from typing import Any

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.rl.setup.config import Objective


class IdleSteps:
    def __init__(self, limit: int, objective: Objective, is_demo: bool) -> None:
        """A `limit` of 0 is none. The demo's task also tries out random models, which earn nothing."""
        self._limit, self._objective, self._is_demo = limit, objective, is_demo
        self._idle: list[dict[str, Any]] = []

    def check(self, metrics: dict[str, Any], is_last: bool) -> None:
        """Every rank has the same metrics, so all of them raise together."""
        self._idle = [*self._idle, metrics][-self._limit :] if self._is_idle(metrics) and self._limit else []
        count = len(self._idle)
        if any(line["groups_with_signal"] for line in self._idle):
            if count == self._limit or (is_last and count == metrics["step"]):
                raise self._error(self._why_masked())
        elif count == self._limit > 0 and not (self._is_demo or is_last):
            raise self._error(
                f"all samples of each prompt got the same reward, {self._mean('reward'):.3g} on average, and "
                f"{self._mean('truncated_share'):.0%} were cut off at rollout.max_new_tokens. Check the "
                "labels, the reward and that limit against transcripts.jsonl."
            )

    def _is_idle(self, metrics: dict[str, Any]) -> bool:
        return metrics["grad_norm"] == 0 or not metrics["groups_with_signal"]

    def _why_masked(self) -> str:
        truncated, capped = self._mean("truncated_share"), self._mean("capped_share")
        if self._objective.importance_mode == "mask" and (
            capped > truncated or not self._objective.mask_truncated
        ):
            return (
                f"objective.importance_mode=mask left out {capped:.0%} of the tokens. Widen the range from "
                "objective.importance_floor to importance_cap, or use the mode cap."
            )
        if self._objective.mask_truncated:
            return (
                f"objective.mask_truncated left out the {truncated:.0%} of the responses that were cut off. "
                "Raise rollout.max_new_tokens, or turn that mask off."
            )
        return (
            "the rewards differ, but no token's gradient is above 0. Check logprob_gap, rollout.temperature "
            "and objective.importance_level."
        )

    def _mean(self, name: str) -> float:
        return fmean(line[name] for line in self._idle)

    def _error(self, cause: str) -> RunError:
        return RunError(
            f"The last {len(self._idle)} steps had no gradient to learn from: {cause} To go on all the same, "
            "set optimizer.max_idle_steps=0."
        )
