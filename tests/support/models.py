"""Small models of the families that `train` builds."""

from contextlib import contextmanager

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.sampler.skeleton import transformers_config
from megatron_nvfp4.trainer.build.initial_weights import fill_weights, random_weights, stored_weights
from megatron_nvfp4.trainer.build.model import build_chunks
from megatron_nvfp4.trainer.ranks import current_device, megatron_ranks

_COMMON = {
    "vocab_size": 131,  # odd, so that tensor parallelism pads it
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}
_QWEN = {"num_experts": 4, "moe_intermediate_size": 64}
FAMILIES = {
    "qwen3_moe": _QWEN | {"head_dim": 32, "norm_topk_prob": True},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 128, "mlp_only_layers": [0]},
    "granitemoe": {
        "num_local_experts": 4,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.5,
        "logits_scaling": 1.5,
    },
}


def config_of(family, **changes):
    return {"model_type": family, **_COMMON, **FAMILIES[family], **changes}


def save_hugging_face_model(folder, family, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_of(family, **changes)))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start constant, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)
    return folder


def megatron_model(config, parallel=None, weights=None, **overrides):
    """This rank's chunks, from the checkpoint in `weights` or else from seeded random weights."""
    shapes = describe_model(config)
    architecture = architecture_of(transformers_config(shapes), shapes)
    chunks = build_chunks(architecture, parallel or Parallelism(), **overrides)
    source = random_weights(0, 0.1, current_device())
    if weights is not None:
        source = stored_weights(HuggingFaceSource(weights, shapes))
    fill_weights(chunks, shapes, source)
    return chunks


@contextmanager
def layout(**sizes):
    parallel = Parallelism(**sizes)
    with megatron_ranks(parallel, seed=0):
        yield parallel
