"""vLLM's /inference/v1/generate, which takes and returns token ids, one prompt a request."""

import base64
import io
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from megatron_nvfp4.engines.control import VLLMControl
from megatron_nvfp4.engines.http import Server, in_background
from megatron_nvfp4.engines.ownership import version_in
from megatron_nvfp4.engines.sampling import RemoteSampler
from megatron_nvfp4.errors import RunError
from megatron_nvfp4.sampler.types import Request, Sample, SamplingParams

_ROUTE = "inference/v1/generate"
# Each request holds a socket, and a process may commonly have 1,024 files open.
_CONNECTIONS = threading.Semaphore(512)


class VLLMSampler(RemoteSampler):
    name = "vLLM"
    length_remedy = "Give it a larger --max-model-len, or lower rollout.max_new_tokens."
    temperature_remedy = "Start it with --logprobs-mode processed_logprobs."

    def _length_limit(self, server: Server) -> int:
        with server.reading("/v1/models"):
            return int(server.get("v1/models")["data"][0]["max_model_len"])

    def _top_logprobs(self, server: Server, prompt: list[int], temperature: float, count: int) -> list[float]:
        with server.reading(f"/{_ROUTE}"):
            choice = _ask(server, prompt, {"temperature": temperature, "max_tokens": 1, "logprobs": count})
            # The drawn token is listed too, however unlikely it is.
            listed = choice["logprobs"]["content"][0]["top_logprobs"]
            return sorted((float(token["logprob"]) for token in listed), reverse=True)[:count]

    def _generate(
        self, server: Server, requests: Sequence[Request], settings: SamplingParams
    ) -> list[Sample]:
        sampling = {
            "temperature": settings.temperature,
            "max_tokens": settings.max_new_tokens,
            "stop_token_ids": sorted(settings.stop_tokens),
            "logprobs": 0,
        }
        with server.reading(f"/{_ROUTE}"):
            asked = [in_background(partial(_ask, server, request.prompt, sampling)) for request in requests]
            choices = [answer.result() for answer in asked]
            version = version_in(VLLMControl(server).version(), self._run, server)
            return [
                self._sample(server, request.prompt, choice, version, settings)
                for request, choice in zip(requests, choices, strict=True)
            ]

    def _sample(
        self,
        server: Server,
        prompt: list[int],
        choice: dict[str, Any],
        version: int,
        settings: SamplingParams,
    ) -> Sample:
        if (ending := choice["finish_reason"]) not in ("stop", "length") or not choice["token_ids"]:
            raise RunError(f"{server.name} gave up on a request: {ending}. See its log.")
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        sample = Sample(prompt, choice["token_ids"], logprobs, version)
        self._require_sound(server, sample, ending == "length", settings)
        if not settings.return_routes:
            return sample
        stored = base64.b64decode(choice.get("routed_experts") or "")
        flat = np.load(io.BytesIO(stored), allow_pickle=False) if stored else np.empty(0)
        return replace(sample, routes=self._checked_routes(server, flat, sample))


def _ask(server: Server, prompt: list[int], sampling: dict[str, Any]) -> dict[str, Any]:
    """This route takes no defaults from the model. `ignore_eos` leaves only the stop tokens that we name."""
    body = {"token_ids": prompt, "sampling_params": sampling | {"ignore_eos": True, "detokenize": False}}
    with _CONNECTIONS:
        [choice] = server.post(_ROUTE, body)["choices"]
    return choice
