"""A run's problems, as tokens of its model."""

from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import has_weights
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.tasks.problems import PromptsTask
from megatron_nvfp4.tasks.prompts import Prompt
from megatron_nvfp4.tasks.tokenizers import (
    ByteTokenizer,
    ModelTokenizer,
    Tokenizer,
    end_tokens,
    has_tokenizer,
)

BYTE_VALUES = 256


def choose_tokenizer(config: RunConfig, files: Path, shapes: ModelShapes, hf_config: Any) -> Tokenizer:
    """For prompts. Unasked, bytes serve only a model that cannot have learned other tokens."""
    rollout = config.rollout
    if has_tokenizer(files) and not config.byte_tokens:
        ends = end_tokens(files, shapes.config, getattr(hf_config, "eos_token_id", None))
        options = rollout.template_options
        return ModelTokenizer(files, ends, rollout.chat_template, options, config.trust_remote_code)
    began_at_random = Path(config.model).expanduser().is_file() and not config.load
    is_trained = has_weights(files) or (hf_config.vocab_size > BYTE_VALUES and not began_at_random)
    if is_trained and not config.byte_tokens:
        raise InputError(
            f"{config.model} has no tokenizer, which --prompts needs. Save it beside config.json. If the "
            "model reads bytes, set byte_tokens=true."
        )
    return ByteTokenizer()


def prompts_task(
    config: RunConfig, prompts: list[Prompt], tokenizer: Tokenizer, vocab_size: int
) -> PromptsTask:
    limits = config.rollout.max_prompt_tokens, vocab_size, config.data.skip_long_prompts
    return PromptsTask(prompts, tokenizer, config.seed, *limits)
