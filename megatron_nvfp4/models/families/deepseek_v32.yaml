version: 1
extends: deepseek_v3
blocks:
  indexer:
    prefix: self_attn.indexer
    linears:
      wq_b:
        shape: [index_n_heads * index_head_dim, q_lora_rank]
        megatron: self_attention.core_attention.indexer.linear_wq_b
      wk:
        shape: [index_head_dim, hidden]
        megatron: self_attention.core_attention.indexer.linear_wk
      weights_proj:
        shape: [index_n_heads, hidden]
        megatron: self_attention.core_attention.indexer.linear_weights_proj
    tensors:
      k_norm.weight: [index_head_dim]
      k_norm.bias: [index_head_dim]
weights:
  indexer_norm:
    tensors: [indexer.k_norm.weight]
    megatron: [self_attention.core_attention.indexer.k_norm.weight]
    zero_centered: false
  indexer_norm_bias:
    tensors: [indexer.k_norm.bias]
    megatron: [self_attention.core_attention.indexer.k_norm.bias]
training:
  settings:
    experimental_attention_variant: "'dsa'"
    cp_comm_type: "'all_gather'"
    dsa_indexer_n_heads: index_n_heads
    dsa_indexer_head_dim: index_head_dim
    dsa_indexer_topk: index_topk
    dsa_indexer_k_norm_epsilon: "1e-6"
    dsa_indexer_weights_proj_output_dtype: "'fp32'"
    dsa_indexer_weights_proj_use_quantization: false
    dsa_indexer_loss_coeff: "0.0"  # which freezes the indexer
    dsa_indexer_rotate_activation: false  # a rotation changes no score, and serves FP8 alone
