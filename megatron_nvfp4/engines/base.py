"""What the sync asks of an engine. An update is `begin`, `send` for each bucket, `finish`, `publish`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.packing.buckets import Bucket, FilledBucket
from megatron_nvfp4.recipe import PrecisionPlan

if TYPE_CHECKING:
    from megatron_nvfp4.engines.plugin import Plugin


@dataclass(frozen=True)
class Manifest:
    """All that every update will hold."""

    plan: PrecisionPlan
    shapes: ModelShapes
    buckets: Sequence[Bucket]
    device: torch.device
    bitwise: bool = False

    @property
    def vocab_size(self) -> int:
        return self.shapes.text_config["vocab_size"]


@dataclass(frozen=True)
class LogprobCheck:
    """`logprobs` has the trainer's for each token but a sequence's first."""

    sequences: list[list[int]]
    logprobs: list[list[float]]

    def require_close(
        self, logprobs: Sequence[Sequence[float | None]], tolerance: float, engine: str
    ) -> float:
        """Returns the mean absolute gap, in nats."""
        if [len(row) for row in logprobs] != [len(row) for row in self.logprobs]:
            raise RunError(f"{engine} did not return a logprob for each token of the probe. See its log.")
        theirs = [[torch.nan if value is None else value for value in row] for row in logprobs]
        gap = (torch.tensor(theirs) - torch.tensor(self.logprobs)).abs().mean().item()
        if not gap <= tolerance:
            raise RunError(
                f"After the update, the logprobs of {engine} are {gap:.3g} nats from the trainer's on "
                f"average; the tolerance is {tolerance:g}. Check its launch settings with `megatron-nvfp4 "
                "audit`."
            )
        return gap


class Engine(ABC):
    """Every step must end by itself, under a timeout of its own."""

    plugin: "Plugin | None" = None
    """Set by a `connect` that names the `digest` check. Weights then go through it, and not to `send`."""

    @abstractmethod
    def senders(self, index: int, engines: int, ranks: int) -> Sequence[int]:
        """The trainer ranks that drive it, given its place among the engines."""

    def is_up(self) -> bool:
        """Asked until it says yes, or raises. It takes seconds at most, so the wait can be interrupted."""
        return True

    @abstractmethod
    def connect(self, manifest: Manifest) -> str:
        """Refuses an engine that would misread the manifest, and names the check that `finish` will run.

        Called before the first update, and again after a failed one.
        """

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def send(self, filled: FilledBucket) -> None:
        """Must be done with the bucket's memory when it returns."""

    @abstractmethod
    def finish(self, probe: LogprobCheck | None) -> float | None:
        """Checks what arrived. Returns the logprob gap, if that was the check."""

    @abstractmethod
    def publish(self, version: int) -> None: ...

    def interrupt(self) -> None:  # noqa: B027 (most engines never wait)
        """After Ctrl-C, from another thread: makes a step that is waiting fail now."""

    @abstractmethod
    def halt(self) -> None:
        """After a failure anywhere: stops serving, and drops what a retry must not reuse."""

    @abstractmethod
    def close(self) -> None: ...
