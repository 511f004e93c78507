"""SGLang's /generate."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.ownership import version_in
from megatron_nvfp4.engines.sampling import RemoteSampler
from megatron_nvfp4.errors import RunError
from megatron_nvfp4.sampler.types import Request, Sample, SamplingParams

# Spelled out: a model's or a server's own defaults would change the distribution that the trainer scores.
_WHOLE_DISTRIBUTION = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "min_new_tokens": 0,
    "n": 1,
    "ignore_eos": False,
} | dict.fromkeys(("logit_bias", "stop", "stop_regex", "regex", "json_schema", "ebnf", "structural_tag"))


class SGLangSampler(RemoteSampler):
    name = "SGLang"
    length_remedy = (
        "Give it a larger --context-length and KV cache, unset SGLANG_MAX_NEW_TOKENS_LIMIT, or lower "
        "rollout.max_new_tokens."
    )
    temperature_remedy = "Start it without SGLANG_RETURN_ORIGINAL_LOGPROB."

    def _length_limit(self, server: Server) -> int:
        with server.reading("/server_info"):
            return int(server.get("server_info")["max_req_len"])

    def _top_logprobs(self, server: Server, prompt: list[int], temperature: float, count: int) -> list[float]:
        sampling = _WHOLE_DISTRIBUTION | {"temperature": temperature, "max_new_tokens": 1}
        body = {"input_ids": [prompt], "sampling_params": sampling, "return_logprob": True}
        answered = server.post("generate", body | {"top_logprobs_num": count})
        with server.reading("/generate"):
            return [float(token[0]) for token in answered[0]["meta_info"]["output_top_logprobs"][0]]

    def _generate(
        self, server: Server, requests: Sequence[Request], settings: SamplingParams
    ) -> list[Sample]:
        samples = self._draw(server, [request.prompt for request in requests], settings)
        return [self._completed(server, sample, settings) for sample in samples]

    def _completed(self, server: Server, sample: Sample, settings: SamplingParams) -> Sample:
        """SGLang also stops at its own model's end-of-sequence ids, which need not be the run's."""
        while (left := settings.max_new_tokens - len(sample.response)) and (
            sample.response[-1] not in settings.stop_tokens
        ):
            [rest] = self._draw(
                server, [sample.prompt + sample.response], replace(settings, max_new_tokens=left)
            )
            response, logprobs = sample.response + rest.response, sample.logprobs + rest.logprobs
            sample = replace(rest, prompt=sample.prompt, response=response, logprobs=logprobs)
        return sample

    def _draw(self, server: Server, prompts: list[list[int]], settings: SamplingParams) -> list[Sample]:
        sampling = _WHOLE_DISTRIBUTION | {
            "temperature": settings.temperature,
            "max_new_tokens": settings.max_new_tokens,
            "stop_token_ids": sorted(settings.stop_tokens),
        }
        body = {
            "input_ids": prompts,
            "sampling_params": sampling,
            "return_logprob": True,
            "return_routed_experts": settings.return_routes,
        }
        answered = server.post("generate", body)
        with server.reading("/generate"):
            answers = [answer["meta_info"] for answer in answered]
            if len(answers) != len(prompts):
                raise ValueError(f"it has {len(answers)} responses for {len(prompts)} prompts")
            return [
                self._sample(server, prompt, answer, settings)
                for prompt, answer in zip(prompts, answers, strict=True)
            ]

    def _sample(
        self, server: Server, prompt: list[int], answer: dict[str, Any], settings: SamplingParams
    ) -> Sample:
        ending, drawn = answer["finish_reason"], answer.get("output_token_logprobs")
        if ending["type"] == "abort" or not drawn:
            raise RunError(f"{server.name} gave up on a request: {ending.get('message')}. See its log.")
        if answer.get("prompt_tokens", len(prompt)) != len(prompt):
            raise RunError(f"{server.name} cut a prompt of {len(prompt)} tokens. {self.length_remedy}")
        logprobs, tokens = [token[0] for token in drawn], [token[1] for token in drawn]
        if len(tokens) != answer.get("completion_tokens", len(tokens)):
            raise ValueError(f"its {len(tokens)} logprobs are not one for each token of the response")
        sample = Sample(prompt, tokens, logprobs, version_in(answer["weight_version"], self._run, server))
        self._require_sound(server, sample, ending["type"] == "length", settings)
        if not settings.return_routes:
            return sample
        flat = np.frombuffer(base64.b64decode(answer.get("routed_experts") or ""), np.int32)
        return replace(sample, routes=self._checked_routes(server, flat, sample))
