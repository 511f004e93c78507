version: 1
extends: glm4_moe
sizes:
  has_qk_norm: false
  has_proj_bias: get('attention_bias', False)
  query_width: heads * (qk_nope_head_dim + qk_rope_head_dim)
blocks:
  attention:
    linears:
      q_proj: null
      k_proj: null
      v_proj: null
      kv_b_proj:
        shape: [heads * (qk_nope_head_dim + v_head_dim), kv_lora_rank]
        module: attention.qkv
        megatron: self_attention.linear_kv_up_proj
      o_proj: {shape: [hidden, heads * v_head_dim]}
    tensors:
      kv_a_layernorm.weight: [kv_lora_rank]
  low_rank_query:
    when: get('q_lora_rank')
    prefix: self_attn
    linears:
      q_a_proj:
        shape: [q_lora_rank, hidden]
        module: attention.qkv
        bias: has_qkv_bias
        fused: fused_qkv_a_proj_with_mqa
        megatron: self_attention.linear_q_down_proj
      kv_a_proj_with_mqa:
        <<: &compressed_keys
          shape: [kv_lora_rank + qk_rope_head_dim, hidden]
          module: attention.qkv
          bias: has_qkv_bias
          megatron: self_attention.linear_kv_down_proj
        fused: fused_qkv_a_proj_with_mqa
      q_b_proj: {shape: [query_width, q_lora_rank], module: attention.qkv, megatron: self_attention.linear_q_up_proj}
    tensors:
      q_a_layernorm.weight: [q_lora_rank]
  full_rank_query:
    when: not get('q_lora_rank')
    prefix: self_attn
    linears:
      q_proj: {shape: [query_width, hidden], module: attention.qkv, megatron: self_attention.linear_q_proj}
      kv_a_proj_with_mqa: *compressed_keys
engine_keys:
  moe_layer_freq: 1
  topk_method: "'noaux_tc' if has_router_correction else 'greedy'"
  scoring_func: "'sigmoid' if has_router_correction else 'softmax'"
weights:
  q_latent_norm:
    tensors: [q_a_layernorm.weight]
    megatron: [self_attention.q_layernorm.weight, self_attention.linear_q_up_proj.layer_norm_weight]
    zero_centered: false
  kv_latent_norm:
    tensors: [kv_a_layernorm.weight]
    megatron: [self_attention.kv_layernorm.weight, self_attention.linear_kv_up_proj.layer_norm_weight]
    zero_centered: false
  self_attention.linear_q_down_proj: {megatron: [self_attention.linear_qkv_down_proj.weight]}
  self_attention.linear_kv_down_proj: {megatron: [self_attention.linear_qkv_down_proj.weight]}
training:
  settings:
    multi_latent_attention: true
    num_query_groups: heads
    kv_channels: v_head_dim
    qk_layernorm: true
    q_lora_rank: get('q_lora_rank')
    kv_lora_rank: kv_lora_rank
    qk_head_dim: qk_nope_head_dim
    qk_pos_emb_head_dim: qk_rope_head_dim
    v_head_dim: v_head_dim
    # These two give the softmax its scale. The frequencies are taken from transformers.
    rotary_scaling_factor: rope_parameters.get('factor') or 1
    mscale_all_dim: rope_parameters.get('mscale_all_dim') or 0
  refused:
    partial_rotary_factor: rope_parameters.get('partial_rotary_factor', 1) != 1
    rope_interleave turned off: not get('rope_interleave', True)
    fewer key-value heads than heads: get('num_key_value_heads', heads) != heads
