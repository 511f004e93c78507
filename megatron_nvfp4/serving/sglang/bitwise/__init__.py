"""Bitwise mode in SGLang. Its scheduler, KV cache, weights and random draws stay its own."""

from functools import partial
from typing import Any

from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.numerics.bitwise.logprobs import log_softmax
from megatron_nvfp4.serving.served_model import ServedModel
from megatron_nvfp4.serving.sglang.bitwise.decoder import decoder_forward
from megatron_nvfp4.targets.bitwise import NO_PREFILL_GRAPHS, require_bitwise_engine
from megatron_nvfp4.targets.settings import BITWISE_VARIABLE


def install(runner: Any, served: ServedModel) -> None:
    require_bitwise_engine(served.plan, served.shapes, get_parallel().tp_size)
    model, sampler = runner.model, runner.sampler
    _refuse_uncovered(runner)
    model.model.forward = partial(decoder_forward, model.model)
    # SGLang multiplies by the inverse, which rounds otherwise.
    model.logits_processor.logit_scale = None
    model.logits_processor._compute_lm_head = partial(_head, getattr(model.config, "logits_scaling", 1))
    sampler.forward = partial(_sample, sampler.forward, sampler.output_logprob_processor)


def _refuse_uncovered(runner: Any) -> None:
    attentions = [layer.self_attn for layer in runner.model.model.layers]
    refusals = {
        f"graphs of prefills. Add {NO_PREFILL_GRAPHS}": runner.device != "cpu"
        and not check_cuda_graph_backend(Phase.PREFILL, Backend.DISABLED),
        "speculative decoding. Leave it out": not runner.spec_algorithm.is_none(),
        "scaled or partial rotary embeddings. Use plain ones": any(
            type(one.rotary_emb).__name__ != "RotaryEmbedding" or one.rotary_emb.rotary_dim != one.head_dim
            for one in attentions
        ),
        "sliding windows. Use a model without them": getattr(
            runner.model.config, "use_sliding_window", False
        ),
    }
    for what, present in refusals.items():
        if present:
            raise InputError(f"Bitwise mode does not cover {what}, or unset {BITWISE_VARIABLE}.")


def _head(divisor: float, hidden: Tensor, head: Any, *_: Any, **__: Any) -> Tensor:
    logits = dense.linear(hidden, head.weight)
    return logits if divisor == 1 else logits / divisor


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
