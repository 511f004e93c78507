"""The requests by which each engine pauses, sleeps and reaches the serving plugin."""

import json
from abc import ABC, abstractmethod
from typing import Any

from megatron_nvfp4.engines.http import Refusal, Server
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.targets.engine import PLUGIN


class EngineControl(ABC):
    def __init__(self, server: Server) -> None:
        self.server = server

    @abstractmethod
    def pause(self, timeout: float | None = None, keep_requests: bool = False) -> None:
        """A request that is kept, not aborted, computes its keys and values again after `resume`."""

    @abstractmethod
    def flush(self) -> None:
        """While paused: drops the keys and values that earlier weights computed."""

    @abstractmethod
    def version(self, timeout: float | None = None) -> str:
        """The label that the engine puts on its answers."""

    @abstractmethod
    def set_version(self, label: str, timeout: float | None = None) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def sleep(self) -> None:
        """While paused: gives the KV cache's memory back. The weights stay."""

    @abstractmethod
    def wake(self) -> None:
        """Does nothing to an engine that is awake."""

    @abstractmethod
    def call(self, request: dict[str, Any], timeout: float | None) -> list[Any]:
        """Hands a request to the serving plugin on each rank, and returns the answers."""


class SGLangControl(EngineControl):
    def pause(self, timeout: float | None = None, keep_requests: bool = False) -> None:
        self.server.post("pause_generation", {"mode": "retract" if keep_requests else "abort"}, timeout)

    def flush(self) -> None:
        self.server.post("flush_cache")

    def version(self, timeout: float | None = None) -> str:
        with self.server.reading("/model_info"):
            return str(self.server.get("model_info", timeout)["weight_version"])

    def set_version(self, label: str, timeout: float | None = None) -> None:
        self.server.post(
            "update_weight_version", {"new_version": label, "abort_all_requests": False}, timeout
        )

    def resume(self) -> None:
        self.server.post("continue_generation")

    def sleep(self) -> None:
        self.server.post("release_memory_occupation", {"tags": ["kv_cache"]})

    def wake(self) -> None:
        self.server.post("resume_memory_occupation", {"tags": ["kv_cache"]})

    def call(self, request: dict[str, Any], timeout: float | None) -> list[Any]:
        body = {"action": PLUGIN, "selector": "target", "names": [json.dumps(request)]}
        ranks = self.server.post("weights_checker", body, timeout)["ranks"]
        # Under data-parallel attention, each scheduler hands on the answers of all ranks.
        answers = {
            int(one["checksums"].get("rank", at)): one["checksums"][PLUGIN] for at, one in enumerate(ranks)
        }
        return [json.loads(answers[rank]) for rank in sorted(answers)]


class VLLMControl(EngineControl):
    def pause(self, timeout: float | None = None, keep_requests: bool = False) -> None:
        self.server.post(f"pause?mode={'keep' if keep_requests else 'abort'}", timeout=timeout)

    def flush(self) -> None:
        """vLLM's pause has done it."""

    def version(self, timeout: float | None = None) -> str:
        try:
            with self.server.reading("/weight_info"):
                return str(self.server.get("weight_info", timeout)["weight_version"])
        except Refusal as refusal:
            raise InputError(f"{refusal}. Start it with VLLM_SERVER_DEV_MODE=1.") from None

    def set_version(self, label: str, timeout: float | None = None) -> None:
        self.server.post("update_weight_version", {"new_version": label}, timeout)

    def resume(self) -> None:
        self.server.post("resume")

    def sleep(self) -> None:
        try:
            self.server.post("release_kv_cache_memory")
        except Refusal:  # vLLM refuses if it is asleep already, and no route tells that from a pause
            self.wake()
            self.pause()
            self.server.post("release_kv_cache_memory")

    def wake(self) -> None:
        self.server.post("wake_up?tags=kv_cache")

    def call(self, request: dict[str, Any], timeout: float | None) -> list[Any]:
        body = {"method": PLUGIN, "args": [json.dumps(request)]}
        return self.server.post("collective_rpc", body, timeout)["results"]
