"""Small configs of each family, and a deep one for tests about layer numbers."""

_COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 160,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
_QWEN = {"num_experts": 4, "head_dim": 32}
_SHARED = {"shared_expert_intermediate_size": 96}
_LINEAR_ATTENTION = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
}
_DEEPSEEK = {
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = {
    **_DEEPSEEK,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 16}

_OWN_KEYS = {
    "qwen3_moe": _QWEN,
    "qwen2_moe": {"num_experts": 4, **_SHARED, "mlp_only_layers": [1]},
    "qwen3_next": {**_QWEN, **_SHARED, **_LINEAR_ATTENTION},
    "qwen3_5_moe_text": {**_QWEN, **_SHARED, **_LINEAR_ATTENTION},
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "minimax_m2": {"num_local_experts": 4, "head_dim": 32, "bos_token_id": 0, "eos_token_id": 0},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},
    "glm4_moe": {**_DEEPSEEK, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _LATENT,
    "deepseek_v2": {**_LATENT, "q_lora_rank": None},
    "deepseek_v3": {**_LATENT, "num_nextn_predict_layers": 1},
    "deepseek_v32": {**_LATENT, **_INDEXER},
    "glm_moe_dsa": {**_LATENT, **_INDEXER, "index_topk_freq": 3},
    "nemotron_h": {
        "hybrid_override_pattern": "MEM*E-MEM*EE",
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 96,
        "moe_latent_size": 32,
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
        "conv_kernel": 4,
    },
}
FAMILIES = tuple(_OWN_KEYS)


def small_config(family, **changes):
    return {"model_type": family, **_COMMON, **_OWN_KEYS[family], **changes}


def deep_config(**changes):
    """48 layers, each with routed experts and a shared one."""
    return small_config("qwen2_moe", **{"num_hidden_layers": 48, "mlp_only_layers": [], **changes})
