"""What the sync asks of an engine. An update is `begin`, `send` for each bucket, `finish`, `publish`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from megatron_nvfp4.engines.plugin import Plugin
from megatron_nvfp4.engines.probe import LogprobCheck
from megatron_nvfp4.transfer.buckets import FilledBucket
from megatron_nvfp4.transfer.manifest import Manifest


class Engine(ABC):
    """Every step must end by itself, under a timeout of its own."""

    plugin: Plugin | None = None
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

    def prepare(self, probe: LogprobCheck | None, keep_requests: bool) -> None:  # noqa: B027
        """Before anything of an update is sent. With `keep_requests`, its pause must abort none."""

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

    def sleep(self) -> None:  # noqa: B027 (a sampler in this process holds no cache between its calls)
        """Stops serving and frees the KV cache, until `wake`. Updates leave it asleep."""

    def wake(self) -> None: ...  # noqa: B027

    def interrupt(self) -> None:  # noqa: B027 (most engines never wait)
        """After Ctrl-C, from another thread: makes a step that is waiting fail now."""

    @abstractmethod
    def halt(self) -> None:
        """After a failure anywhere: stops serving, and drops what a retry must not reuse."""

    @abstractmethod
    def close(self) -> None: ...
