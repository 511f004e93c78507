"""Small models of the families that `train` builds."""

from contextlib import contextmanager
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.sampler.skeleton import transformers_config
from megatron_nvfp4.targets.limits import BITWISE_FAMILIES, GATED_DELTA_FAMILIES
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
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_DEEPSEEK = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 256,
}
_LATENT = _DEEPSEEK | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
}
_SPARSE = _LATENT | {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 24}
_GATED_DELTA = _QWEN | {
    "head_dim": 32,
    "shared_expert_intermediate_size": 64,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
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
    "mixtral": {"num_local_experts": 4},
    "glm4_moe": _DEEPSEEK | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _LATENT,
    "deepseek_v2": _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v32": _SPARSE | {"rope_parameters": YARN},
    "glm_moe_dsa": _SPARSE | {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    "qwen3_next": _GATED_DELTA,
    "qwen3_5_moe_text": _GATED_DELTA,
}
# Each family that bitwise mode covers, and the other ways of its routers and rotary embeddings.
# Those with gated delta layers have tests of their own.
BITWISE_CASES = [
    *(
        (family, {})
        for family in FAMILIES
        if family in BITWISE_FAMILIES and family not in GATED_DELTA_FAMILIES
    ),
    ("qwen3_moe", {"rope_parameters": YARN}),
    ("glm4_moe", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    (
        "glm4_moe",
        {"norm_topk_prob": False, "rope_parameters": YARN | {"attention_factor": 1.3, "truncate": False}},
    ),
]


def config_of(family, **changes):
    return {"model_type": family, **_COMMON, **FAMILIES[family], **changes}


def with_every_expert(family):
    """Changes to a config by which each token takes all experts, so that no rounding can flip a route."""
    experts = FAMILIES[family].get("n_routed_experts")
    return {"num_experts_per_tok": experts, "topk_group": 2} if experts else {"num_experts_per_tok": 4}


def save_hugging_face_model(folder, family, **changes):
    return save_model_of(folder, config_of(family, **changes))


def save_model_of(folder, config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(config)))
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:  # norms and biases start constant, which would hide a mix-up
            tensor += 0.2 * torch.randn_like(tensor)
    model.bfloat16().save_pretrained(folder)
    return folder


def with_long_memory(folder):
    """transformers' random gated delta layers forget within one token, which would hide a wrong state."""
    tensors = load_file(file := folder / "model.safetensors")
    rates = {
        name: torch.linspace(-5, -1, len(old)).to(old) for name, old in tensors.items() if "A_log" in name
    }
    save_file({name: tensor.clone() for name, tensor in tensors.items()} | rates, file, {"format": "pt"})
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
