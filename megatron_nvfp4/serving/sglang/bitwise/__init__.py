"""Bitwise mode in SGLang. Its scheduler, KV cache, weights and random draws stay its own."""

from functools import partial
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from megatron_nvfp4.numerics.bitwise.logprobs import log_softmax
from megatron_nvfp4.serving.bitwise import replace_linears
from megatron_nvfp4.serving.served_model import ServedModel
from megatron_nvfp4.serving.sglang.bitwise.decoder import SGLangForward, split_by_outputs


def prepare(model: Any) -> None:
    """Before any weight is loaded."""
    replace_linears(model, split_by_outputs)


def install(runner: Any, served: ServedModel) -> None:
    model, sampler, overrides = runner.model, runner.sampler, runner.model_config.model_override_args
    forward = SGLangForward(
        served.plan.cache_formats, model.model, served.shapes, overrides, get_parallel().attn_tp_size
    )
    model.model.forward = forward.hidden_states
    # Every layer reads the table of slots. By default, the scheduler rewrites it once a graph has begun.
    envs.SGLANG_FORCE_COARSE_WAR_BARRIER.set(True)
    # SGLang multiplies by the inverse, which rounds otherwise.
    model.logits_processor.logit_scale = None
    model.logits_processor._compute_lm_head = forward.logits
    sampler.forward = partial(_sample, sampler.forward, sampler.output_logprob_processor)


def _sample(
    draw: Any, reporter: Any, logits_output: Any, sampling_info: Any, return_logprob: bool,
    top_logprobs_nums: Any, token_ids_logprobs: Any, *arguments: Any, **options: Any,
) -> Tensor:  # fmt: skip
    """SGLang draws from the same logits, which it overwrites. We report their logprobs."""
    wanted = top_logprobs_nums, token_ids_logprobs
    if not return_logprob:
        return draw(logits_output, sampling_info, False, *wanted, *arguments, **options)
    logprobs = log_softmax(logits_output.next_token_logits, sampling_info.temperatures.view(-1))
    tokens = draw(logits_output, sampling_info, False, *wanted, *arguments, **options)
    reporter.compute_logprobs(logprobs, *wanted, tokens).write_output_to(logits_output)
    return tokens
