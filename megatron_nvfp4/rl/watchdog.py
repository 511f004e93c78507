"""Ends a run whose metrics show that it cannot learn what was meant."""

from typing import Any

from megatron_nvfp4.errors import Diverged, RunError
from megatron_nvfp4.rl.setup.config import Optimizer


class Watchdog:
    def __init__(self, optimizer: Optimizer, bitwise: bool) -> None:
        self._optimizer, self._bitwise = optimizer, bitwise
        self._skipped_in_a_row = 0

    def check(self, metrics: dict[str, Any]) -> None:
        """Every rank has the same metrics, so all of them raise together."""
        self._check_gap(metrics)
        self._check_finite(metrics)

    def _check_gap(self, metrics: dict[str, Any]) -> None:
        if self._bitwise and metrics["quantization_gap"] not in (0, None):
            raise RunError(
                f"Step {metrics['step']}: bitwise is set, but on the same weights the trainer's logprobs "
                f"differ from the sampler's, by {metrics['quantization_gap']:.3g} a token. Give both the "
                "same kind of device and the same version of this package, or turn bitwise off."
            )

    def _check_finite(self, metrics: dict[str, Any]) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if metrics["grad_norm"] is None else 0
        if self._skipped_in_a_row >= self._optimizer.max_skipped_steps:
            raise Diverged(
                f"The loss or gradient was not finite for {self._skipped_in_a_row} steps in a row. Lower "
                "optimizer.lr."
            )
